// Finds the nearest pixel with a count along a row or column, in constant time at any distance.
//
// A tile has a word of bits for each of its 32 rows and 32 columns. A scan along each line of words adds the nearest
// set bit outside the tile on either side. A search then reads one word, and one of those two if the word has no bit.
#pragma once

#include "core/cuda/tiling.cuh"
#include "flow_projection/plan.h"

namespace fatops::detail::projection {

static_assert(kTileSide == kWarpSize);
using Tiles = Tiling<kTileSide, kTileSide>;

enum Axis { kAlongRow, kAlongColumn };
enum Side { kBefore, kAfter };

// The position of the set bit nearest to bit `index` on one side of it, or -1.
__device__ __forceinline__ int nearest_bit(uint32_t bits, int index, int side) {
  if (side == kBefore) return 31 - __clz(static_cast<int>(bits & ((1U << index) - 1)));
  return __ffs(static_cast<int>(bits & (~1U << index))) - 1;
}

struct TileMarks {
  uint32_t holes[kTileSide];     // By row.
  uint32_t stops[2][kTileSide];  // By axis and line: the pixels whose count is not 0.
  int outside[2][2][kTileSide];  // By axis, side and line: a column or row of the frame, or -1.

  // The column or row of the nearest stop, or -1. The tile begins at `origin` along the axis.
  __device__ __forceinline__ int nearest(int axis, int side, int line, int origin, int index) const {
    const int bit = nearest_bit(stops[axis][line], index, side);
    const int beyond = outside[axis][side][line];
    return bit >= 0 ? origin + bit : beyond;
  }
};

// One warp fills `outside` for one side of one line, which runs through `count` tiles that are `stride` apart.
__device__ __forceinline__ void link_line(TileMarks* first, int count, int stride, int axis, int side, int line) {
  int carried = -1;
  for (int done = 0; done < count; done += kWarpSize) {
    // The lanes go away from the side that is searched.
    const int step = done + warp_lane();
    const int tile = side == kBefore ? step : count - 1 - step;
    const uint32_t bits = step < count ? first[tile * stride].stops[axis][line] : 0;
    const int bit = side == kBefore ? 31 - __clz(static_cast<int>(bits)) : __ffs(static_cast<int>(bits)) - 1;
    const int stop = tile * kTileSide + bit;
    const uint32_t with_stops = __ballot_sync(kWholeWarp, bits != 0);
    const int lane = nearest_bit(with_stops, warp_lane(), kBefore);
    const int found = __shfl_sync(kWholeWarp, stop, greater(lane, 0));
    if (step < count) first[tile * stride].outside[axis][side][line] = lane >= 0 ? found : carried;
    if (with_stops != 0) carried = __shfl_sync(kWholeWarp, stop, 31 - __clz(static_cast<int>(with_stops)));
  }
}

}  // namespace fatops::detail::projection
