// What a search hands to the sort that orders its rows.
#pragma once

#include "coordinates/problem.h"
#include "core/cuda/launch.cuh"

namespace fatops::detail::coordinates {

// A key is the search's number, and then the high bits of the row's rank.
struct SortInput {
  uint32_t* keys;
  int32_t* rows;
  uint32_t prefix;
  int dropped_bits;

  __device__ __forceinline__ void put(int64_t row, bool is_used, uint32_t mask) const {
    keys[row] = prefix | gray_rank(mask) >> dropped_bits;
    rows[row] = is_used ? static_cast<int32_t>(row) : -1;
  }
};

}  // namespace fatops::detail::coordinates
