// A Bloom filter over the cells of a 3-D map, which spares a search most of its random reads of the hash table.
//
// On a scan nine in ten neighbours are absent. Here a word has a bit for each cell of a 4 x 4 x 2 brick, so all the
// neighbours of a row lie in a few words. Bricks may share a word, and a set bit only says that the cell may be taken.
#pragma once

#include "core/cuda/launch.cuh"

namespace fatops::detail::coordinates {

struct CellFilter {
  uint32_t* words = nullptr;
  int word_bits = 0;  // There are 2 ^ this many, at least 2.
  int unit_bits = 0;  // The cells are 2 ^ this apart. Any value gives right answers.

  // A cell is (batch, x, y, z), modulo 2 ^ 32.
  __device__ __forceinline__ void add(uint4 cell) const { atomicOr(word_of(cell), bit_of(cell)); }
  __device__ __forceinline__ bool may_have(uint4 cell) const { return (__ldg(word_of(cell)) & bit_of(cell)) != 0; }

 private:
  __device__ __forceinline__ uint32_t* word_of(uint4 cell) const {
    const uint32_t sum = cell.x * 0x9e3779b1U + (cell.y >> unit_bits >> 2) * 0x85ebca77U +
                         (cell.z >> unit_bits >> 2) * 0xc2b2ae3dU + (cell.w >> unit_bits >> 1) * 0x27d4eb2fU;
    return words + ((sum ^ sum >> 15) * 0x2c1b3c6dU >> (32 - word_bits));
  }

  __device__ __forceinline__ uint32_t bit_of(uint4 cell) const {
    return 1U << ((cell.y >> unit_bits & 3) | (cell.z >> unit_bits & 3) << 2 | (cell.w >> unit_bits & 1) << 4);
  }
};

}  // namespace fatops::detail::coordinates
