// How the backward pass numbers its samples, and the kernels that sort them by cell. Only columns.cu includes it.
#pragma once

#include "core/cuda/buckets.cuh"
#include "deform_conv/sampling.cuh"

namespace fatops::detail::deformable {

// Samples are numbered [pixel / kAdjacent][tap][offset group][pixel % kAdjacent]. Then neighbours read whole sectors
// both of the offsets, where pixels are adjacent, and of the columns, where the offset groups are.
constexpr int kAdjacent = 16;

struct Round {
  Sampler sampler;
  Divisor offset_groups;
  Divisor taps;
  Divisor out_area;
  Divisor out_width;
  Divisor cells;  // A cell is the square between four pixels, so a plane has (H + 1) (W + 1).
  int first_pixel;
  int pixels;
  int first_item;
  int samples;

  struct Found {
    bool exists;
    int row;  // Of the columns.
    OutputPixel at;
    Tap tap;
  };

  __device__ __forceinline__ Found find(int number) const {
    int rest = number / kAdjacent;
    const int offset_group = offset_groups.split(rest), tap = taps.split(rest);
    const int row = rest * kAdjacent + number % kAdjacent;
    int item = first_pixel + min(row, pixels - 1), y = out_area.split(item);
    const int x = out_width.split(y);
    return {row < pixels, row, {item, y, x}, {offset_group, tap}};
  }

  template <typename Real>
  __device__ __forceinline__ int cell_of(const Found& found, const Sample<Real>& sample) const {
    const Shape& shape = sampler.shape;
    const int plane = (found.at.item - first_item) * shape.offset_groups + found.tap.offset_group;
    return (plane * (shape.height + 1) + sample.top + 1) * (shape.width + 1) + sample.left + 1;
  }
};

constexpr int kSortThreads = 256;

// The counting sort leaves each cell's samples in any order, and each warp's worth of cells anywhere.
struct CountingSort {
  int32_t* counts;  // For each cell, and one more for all. They become the cells' starts.
  int2* ranks;      // For each sample, its cell and its place there.
  int32_t* sorted;
};

// A sample outside the image adds to no pixel, so any cell can take it. A few dozen go to each of some cells.
template <typename Real>
__global__ void __launch_bounds__(kSortThreads)
    cells_kernel(const FATOPS_GRID_CONSTANT Round round, const Buckets::Entries entries, const CountingSort sort) {
  pdl_launch_dependents();
  if (global_thread() >= round.samples) return;
  const auto number = static_cast<int>(global_thread());
  const Round::Found found = round.find(number);
  const Sample<Real> sample = round.sampler.locate<Real>(found.at, found.tap);
  int spread = number / 64;
  const int cell = sample.corners != 0 ? round.cell_of(found, sample) : round.cells.split(spread);
  if (sort.counts == nullptr) return entries.put(number, cell);
  sort.ranks[number] = make_int2(cell, atomicAdd(sort.counts + cell, 1));
}

// A thread takes four cells.
__global__ void __launch_bounds__(kSortThreads) starts_kernel(const CountingSort sort, const int quads) {
  pdl_launch_dependents();
  pdl_wait();
  int4* const own = reinterpret_cast<int4*>(sort.counts) + lesser<int64_t>(global_thread(), quads);
  const int4 counts = global_thread() < quads ? __ldcg(own) : int4{};
  const int total = counts.x + counts.y + counts.z + counts.w;
  int end = total;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, end, distance);
    end += warp_lane() >= distance ? before : 0;
  }
  const int taken = warp_lane() == kWarpSize - 1 ? atomicAdd(sort.counts + ptrdiff_t{4} * quads, end) : 0;
  const int start = __shfl_sync(kWholeWarp, taken, kWarpSize - 1) + end - total;
  if (global_thread() < quads)
    *own = make_int4(start, start + counts.x, start + counts.x + counts.y, start + total - counts.w);
}

__global__ void __launch_bounds__(kSortThreads) place_kernel(const CountingSort sort, const int samples) {
  pdl_launch_dependents();
  pdl_wait();
  if (global_thread() >= samples) return;
  const int2 rank = __ldcg(sort.ranks + global_thread());
  sort.sorted[__ldcg(sort.counts + rank.x) + rank.y] = static_cast<int>(global_thread());
}

}  // namespace fatops::detail::deformable
