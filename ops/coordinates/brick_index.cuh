// An index of a 3-D map by bricks of 4 x 4 x 4 cells, which a long search builds for itself.
//
// A map's own table costs two random reads for each neighbour: a slot, and then a key. But all the neighbours of a row
// lie in a few bricks. So only bricks are hashed here, and each has a bit for every cell and a list of its rows.
#pragma once

#include "coordinates/problem.h"
#include "core/cuda/launch.cuh"

namespace fatops::detail::coordinates {

constexpr int kBrickSide = 4;

// The distance between a brick's cells along each axis. Points that lie between them are in other bricks.
struct CellSpacing {
  int32_t steps[3];
};

__device__ __forceinline__ int place_in_brick(int32_t position, int32_t step) {
  return floor_div(position, step) & (kBrickSide - 1);
}

// Three small numbers along the axes, a byte each, so that one addition adds them all.
struct Places {
  uint32_t bytes;

  __device__ __forceinline__ int along(int axis) const { return static_cast<int>(bytes >> 8 * axis & 0xff); }

  // x + side (y + side z). A side is at most 4, so the product's lower bytes carry nothing into its third.
  __device__ __forceinline__ int flat(uint32_t side) const {
    return static_cast<int>(bytes * (1U << 16 | side << 8 | side * side) >> 16 & 0xff);
  }
  __device__ __forceinline__ int cell() const { return Places{bytes & 0x030303U}.flat(kBrickSide); }
  __device__ __forceinline__ Places brick() const { return {bytes >> 2 & 0x3f3f3fU}; }
};

// A brick as a point of a `HashTable`: its lowest cell, which may lie outside int32. It equals any key that it holds.
struct BrickPoint {
  static constexpr int columns = 4;  // NOLINT(readability-identifier-naming): the name that all points have.
  int64_t origin[columns];
  CellSpacing spacing;

  FATOPS_INLINE int64_t at(int column) const { return origin[column]; }
};

FATOPS_INLINE bool equals(const BrickPoint& brick, const int32_t* key) {
  bool same = key[0] == brick.origin[0];
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t distance = key[axis + 1] - brick.origin[axis + 1], step = brick.spacing.steps[axis];
    same &= (distance == 0) | (distance == step) | (distance == 2 * step) | (distance == 3 * step);
  }
  return same;
}

// Every row of the map has one, but only that of the first row to enter a brick describes the brick.
struct alignas(16) BrickRecord {
  unsigned long long absent;  // A bit for each cell. Inverted, so that one fill with ones clears records and slots.
  int32_t start;              // Of its list, which is in the order of the cells.
  int32_t owner;              // The row whose record describes this row's brick, or -1.

  static __device__ __forceinline__ BrickRecord empty() { return {~0ULL, -1, -1}; }

  __device__ __forceinline__ bool has(int cell) const { return (absent >> cell & 1) == 0; }
  __device__ __forceinline__ int position_of(int cell) const {
    return start + __popcll(~absent & ((1ULL << cell) - 1));
  }
};

struct BrickIndex {
  const int32_t* keys;
  int64_t key_rows;
  CellSpacing spacing;
  HashTable owners;
  BrickRecord* records;
  int32_t* lists;
  uint32_t* listed;  // The rows that have a place in `lists`, while it is built.

  __device__ __forceinline__ BrickRecord find(const BrickPoint& brick) const {
    const int owner = owners.find(brick, keys, key_rows);
    return owner < 0 ? BrickRecord::empty() : records[owner];
  }
};

// Reserves an index of the map that `search` looks in.
class BrickIndexBuilder {
 public:
  BrickIndexBuilder(const SearchProblem& search, CellSpacing spacing, Call& call);

  // `clear` must come before the first launch of `chain`.
  void clear(const Call& call) const;
  void build(PdlChain& chain, const Call& call) const;

  const BrickIndex& index() const { return index_; }

 private:
  BrickIndex index_;
  HashTable of_map_;
  int64_t filled_bytes_;  // The records, and then the slots.
};

}  // namespace fatops::detail::coordinates
