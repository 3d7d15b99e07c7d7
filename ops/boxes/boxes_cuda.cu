// The overlaps, with a thread for each pair, and points in boxes, with a thread for each point.
#include "boxes/problem.h"
#include "boxes/tuning.h"
#include "core/cuda/marker.cuh"

namespace fatops::detail {

template const void* marker_kernel<Operator::boxes>();

namespace boxes {
namespace {

__global__ void __launch_bounds__(kThreads) overlap_kernel(const Overlaps problem) {
  const int64_t pair = global_thread();
  if (pair < problem.count) problem.write(pair / problem.columns, pair % problem.columns);
}

__global__ void __launch_bounds__(kThreads) contain_kernel(const Containment problem, unsigned tiles) {
  __shared__ Cuboid cuboids[kThreads];
  const int64_t item = blockIdx.x / tiles, point = int64_t{blockIdx.x % tiles} * kThreads + threadIdx.x;
  const bool exists = point < problem.point_count;
  const float* from = problem.points + 3 * (item * problem.point_count + (exists ? point : 0));
  const float x = from[0], y = from[1], z = from[2];
  unsigned owner = ~0U;
  for (int first = 0; first < problem.box_count; first += kThreads) {
    const int count = min(kThreads, problem.box_count - first);
    __syncthreads();
    if (block_thread() < count) cuboids[threadIdx.x] = problem.cuboid(item, first + block_thread());
    __syncthreads();
#pragma unroll 4
    for (int box = 0; box < count; ++box) {
      const bool is_inside = cuboids[box].holds(x, y, z);
      if (is_inside) owner = umin(owner, first + box);
      if (problem.is_mask && exists) problem.mask_row(item, first + box)[point] = is_inside ? 1 : 0;
    }
  }
  if (!problem.is_mask && exists) problem.output[item * problem.point_count + point] = static_cast<int32_t>(owner);
}

}  // namespace

void overlap_cuda(const Overlaps& problem, Call& call) {
  if (call.start("pairs")) launch(call, overlap_kernel, grid_for(problem.count, kThreads), problem);
}

void contain_cuda(const Containment& problem, Call& call) {
  const int64_t tiles = ceil_div(problem.point_count, kThreads);
  if (call.start("tiles")) launch(call, contain_kernel, {problem.batch * tiles, kThreads}, problem, tiles);
}

}  // namespace boxes
}  // namespace fatops::detail
