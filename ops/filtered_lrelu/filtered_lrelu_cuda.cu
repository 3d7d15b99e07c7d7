// Runs the chosen kernel, and the sums for the bias gradient.
#include "core/cuda/marker.cuh"
#include "core/description.h"
#include "filtered_lrelu/kernels.cuh"
#include "upfirdn2d/describe.h"

namespace fatops::detail {

template const void* marker_kernel<Operator::filtered_lrelu>();

namespace filtered {
namespace {

constexpr int kThreads = 256;

// A block for each channel. `redone` is the outputs, in planes of `area`, if they can differ from the partial sums.
__global__ void __launch_bounds__(kThreads)
    sum_channels(PartialSums partial, int64_t batch, AnyFloats redone, int64_t area, AnyFloats sums) {
  __shared__ double of_warp[kThreads / kWarpSize];
  pdl_wait();
  double sum = 0;
  for (int64_t image = 0; image < batch; ++image) {
    const double* of_plane = partial.of_task + (image * gridDim.x + blockIdx.x) * partial.per_plane;
    for (int64_t task = block_thread(); task < partial.per_plane; task += kThreads) sum += __ldcg(of_plane + task);
  }
  if (redone && __syncthreads_or(isfinite(sum) ? 0 : 1) != 0) {
    sum = 0;
    for (int64_t image = 0; image < batch; ++image) {
      const int64_t plane = (image * gridDim.x + blockIdx.x) * area;
#pragma unroll 1
      for (int64_t index = block_thread(); index < area; index += kThreads) sum += redone.load<float>(plane + index);
    }
  }
  sum = sum_over_lanes(sum);
  if (warp_lane() == 0) of_warp[block_thread() / kWarpSize] = sum;
  __syncthreads();
  if (block_thread() != 0) return;
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) sum += of_warp[warp];
  sums.store(blockIdx.x, sum);
}

}  // namespace

Planar::Planar(const Problem& problem, const Sides& sides, DType dtype, Call& call)
    : given_(problem), problem_(problem) {
  const auto is_transposed = [&](const View& view) { return problem.input_scales || is_channels_last(view); };
  const auto planes_for = [&](const View& view, Layouts& layouts) {
    View planes = result(view, {view.sizes[0], problem.up.channels, view.sizes[2], view.sizes[3]}, dtype);
    planes.data = call.scratch_bytes(planes.count(), size_of(dtype));
    layouts = {any_floats(planes),  any_floats(view), view.sizes[0],
               problem.up.channels, view.sizes[1],    view.sizes[2] * view.sizes[3]};
    return planes;
  };
  const auto& [input, output] = sides;
  problem_.up.input = resample::planes_of(is_transposed(input) ? planes_for(input, input_) : call.input(input, dtype));
  problem_.down.output =
      resample::planes_of(is_transposed(output) ? planes_for(output, output_) : call.output(output, dtype));
  problem_.input_scales = problem_.output_scales = {};
  problem_.spare_channels = 0;
}

bool Planar::start(const char* variant, Call& call) const {
  if (!call.start(variant)) return false;
  to_planes(input_, static_cast<const float*>(given_.input_scales.data), call);
  return true;
}

void Planar::finish(const Call& call) const {
  to_channels_last(output_, static_cast<const float*>(given_.output_scales.data), call);
}

void PartialSums::finish(const Problem& problem, bool follows_redo, const Call& call) const {
  if (!problem.sums) return;
  const Stage& down = problem.down;
  launch(call, sum_channels, Grid{down.channels, kThreads}.with_pdl(follows_redo), *this, down.batch,
         follows_redo ? down.output.elements : AnyFloats{}, int64_t{down.y.out} * down.x.out, problem.sums);
}

void clear_spare_pieces(const Problem& problem, const Call& call) {
  if (problem.mode == Mode::record && problem.piece_bytes > int64_t{problem.up.y.out} * problem.piece_pitch()) {
    fill_bytes(call, problem.pieces, 0, problem.planes() * problem.piece_bytes);
  }
}

void filter_cuda(const Problem& problem, const Sides& sides, Call& call) {
  const DType dtype = problem.up.dtype;
  switch (choose_kernel(problem, call.gpu(), call.refusals())) {
    case Kernel::channels_last: return filter_channels_last(problem, call);
    case Kernel::tensor_cores: return filter_on_tensor_cores(Planar(problem, sides, dtype, call), call);
    case Kernel::strips:
      // Cards that have bf16 have tensor cores, so it is too rare here for kernels of its own.
      return filter_by_strips(Planar(problem, sides, dtype == DType::f16 ? dtype : DType::f32, call), call);
    case Kernel::general: return filter_in_general(problem, call);
  }
}

}  // namespace filtered
}  // namespace fatops::detail
