// The level table inside a kernel, and the order in which kernels visit queries.
#pragma once

#include "core/cuda/packs.cuh"
#include "deform_attn/plan.h"

namespace fatops::detail::deform_attn {

// Reads device tables where there are any. A level that they put outside `value` comes back empty, and clears `fits`.
__device__ inline Level read_level(const Problem& problem, int index, bool& fits) {
  const Level& host = problem.levels[index];
  const DeviceTable& shapes = problem.device_shapes;
  const int64_t height = shapes.data != nullptr ? shapes.at(index, 0) : host.height;
  const int64_t width = shapes.data != nullptr ? shapes.at(index, 1) : host.width;
  uint64_t start = problem.device_starts.data != nullptr ? problem.device_starts.at(index) : host.start;
  if (shapes.data != nullptr && problem.running_starts) {
#pragma unroll 1
    for (int before = 0; before < index; ++before) {
      start += static_cast<uint64_t>(shapes.at(before, 0)) * static_cast<uint64_t>(shapes.at(before, 1));
    }
  }
  fits = level_fits(height, width, static_cast<int64_t>(start), problem.pixels);
  if (height == 0 || !fits) return {0, 0, 0, host.points};
  return {static_cast<int>(height), static_cast<int>(width), static_cast<int>(start), host.points};
}

// The answer to a wrong table, which a kernel cannot refuse. For the whole grid. All ones are NaN in every dtype.
__device__ __forceinline__ void fill_with_nan(void* results, int64_t bytes) {
#pragma unroll 1
  for (int64_t index = global_thread(); index < bytes / 2; index += int64_t{gridDim.x} * block_size())
    static_cast<uint16_t*>(results)[index] = 0xffff;
}

// Lives in shared memory.
struct LevelTable {
  Level levels[kMaxLevels];
  // Whether the levels lie end to end and fill `value`, as they do in every model.
  bool regular;
  // Whether the front would have refused these tables on the host.
  bool wrong;

  // For the whole block; it ends in a barrier.
  __device__ void load(const Problem& problem) {
    const int index = block_thread();
    if (index < kWarpSize) {
      bool fits = true;
      const Level level = index < problem.level_count ? read_level(problem, index, fits) : Level{};
      levels[index] = level;
      const int end = level.start + level.height * level.width;
      const int previous_end = __shfl_up_sync(kWholeWarp, end, 1);
      const bool follows = level.start == (index == 0 ? 0 : previous_end) && level.width > 0 &&
                           (index < problem.level_count - 1 || end == problem.pixels);
      const bool all_follow =
          __all_sync(kWholeWarp, follows || index >= problem.level_count) != 0 && problem.level_count > 0;
      bool is_wrong = false;
      if (!all_follow) {
        const auto covered = sum_over_lanes<int64_t>(end - level.start);
        is_wrong = __all_sync(kWholeWarp, fits) == 0 || (problem.must_cover && covered != problem.pixels);
      }
      if (index == 0) {
        regular = all_follow;
        wrong = is_wrong;
      }
    }
    __syncthreads();
  }

  // The query that is visited at `position`. With one query per pixel this is an encoder, whose queries sample near
  // their own pixels, so that those of a patch share pixels. It is only an order: results do not depend on the guess.
  template <int BandBits>
  __device__ int query_at(const Problem& problem, int position) const {
    return problem.queries == problem.pixels ? pixel_at<BandBits>(problem, position) : position;
  }

  // Visits bands of 2^BandBits rows column by column, which makes any run of positions a compact patch.
  template <int BandBits>
  __device__ int pixel_at(const Problem& problem, int position) const {
    if (!regular) return position;
    int index = 0;
    while (index + 1 < problem.level_count && position >= levels[index + 1].start) ++index;
    const Level level = levels[index];
    const unsigned inside = position - level.start;
    const unsigned first_row = inside / level.width >> BandBits << BandBits;
    const unsigned rows = min(level.height - first_row, 1U << BandBits);
    const unsigned in_band = inside - first_row * level.width;
    const unsigned column = rows == 1U << BandBits ? in_band >> BandBits : in_band / rows;
    return static_cast<int>(level.start + (first_row + in_band - column * rows) * level.width + column);
  }
};
static_assert(sizeof(LevelTable) == kLevelTableBytes);

}  // namespace fatops::detail::deform_attn
