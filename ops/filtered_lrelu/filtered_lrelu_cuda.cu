// The choice of a kernel, and the sums for the bias gradient.
#include "core/cuda/marker.cuh"
#include "filtered_lrelu/kernels.cuh"
#include "filtered_lrelu/plan.h"

namespace fatops::detail {

template const void* marker_kernel<Operator::filtered_lrelu>();

namespace filtered {
namespace {

constexpr int kThreads = 256;

// A block for each channel.
__global__ void __launch_bounds__(kThreads) sum_channels(PartialSums partial, int64_t batch, AnyFloats sums) {
  __shared__ double of_warp[kThreads / kWarpSize];
  double sum = 0;
  for (int64_t image = 0; image < batch; ++image) {
    const double* of_plane = partial.of_task + (image * gridDim.x + blockIdx.x) * partial.per_plane;
    for (int64_t task = block_thread(); task < partial.per_plane; task += kThreads) sum += of_plane[task];
  }
  sum = sum_over_lanes(sum);
  if (warp_lane() == 0) of_warp[block_thread() / kWarpSize] = sum;
  __syncthreads();
  if (block_thread() != 0) return;
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) sum += of_warp[warp];
  sums.store(blockIdx.x, sum);
}

}  // namespace

void PartialSums::finish(const Problem& problem, const Call& call) const {
  if (problem.sums) launch(call, sum_channels, {problem.up.channels, kThreads}, *this, problem.up.batch, problem.sums);
}

void clear_spare_pieces(const Problem& problem, const Call& call) {
  if (problem.mode == Mode::record && problem.piece_bytes > int64_t{problem.up.y.out} * problem.piece_pitch()) {
    fill_bytes(call, problem.pieces, 0, problem.planes() * problem.piece_bytes);
  }
}

void filter_cuda(const Problem& problem, const Sides& sides, Call& call) {
  if (!kLreluTensorCoresVariant.is_skipped() && filter_on_tensor_cores(problem, sides, call)) return;
  if (!kLreluStripsVariant.is_skipped() && filter_by_strips(problem, sides, call)) return;
  filter_in_general(problem, call);
}

}  // namespace filtered
}  // namespace fatops::detail
