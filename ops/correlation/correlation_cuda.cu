// The general kernels, with one thread for each result, and the launches.
#include "core/cuda/marker.cuh"
#include "core/cuda/tiling.cuh"
#include "correlation/plan.h"
#include "correlation/quads.cuh"

namespace fatops::detail {

template const void* marker_kernel<Operator::correlation>();

namespace cost_volume {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ bool in_frame(const FrameShape& shape, int x, int y) {
  return x >= 0 && x < shape.width && y >= 0 && y < shape.height;
}

template <typename Real>
__global__ void __launch_bounds__(kThreads) forward_kernel(const Problem problem, const Pixels pixels) {
  const int64_t plane = global_thread() / pixels.count();
  if (plane >= problem.planes()) return;
  const FrameShape& shape = problem.shape;
  const auto [item, y, x] = pixels[static_cast<int>(global_thread() - plane * pixels.count())];
  const int other_x = x + problem.shift(static_cast<int>(plane) % problem.side());
  const int other_y = y + problem.shift(static_cast<int>(plane) / problem.side());
  const bool meets = in_frame(shape, other_x, other_y);
  Real sum = 0;
#pragma unroll 1
  for (int64_t start = 0; start < int64_t{problem.channels} * shape.area(); start += shape.area()) {
    const Real other = meets ? problem.b.load<Real>(item, start + other_y * shape.width + other_x) : 0;
    sum += problem.a.load<Real>(item, start + y * shape.width + x) * other;
  }
  problem.volume.store(item, plane * shape.area() + y * shape.width + x, sum * static_cast<Real>(problem.scale));
}

// The gradient of `a`, or if `mirrored` of `b`.
template <typename Real>
__global__ void __launch_bounds__(kThreads) backward_kernel(const Problem problem, const Pooling pooling,
                                                            const Pixels pixels, bool mirrored, const Frames gradient) {
  const int64_t channel = global_thread() / pixels.count();
  if (channel >= problem.channels) return;
  const auto [item, y, x] = pixels[static_cast<int>(global_thread() - channel * pixels.count())];
  gradient.store(item, channel * problem.shape.area() + y * problem.shape.width + x,
                 gradient_at<Real>(problem, pooling, mirrored, item, channel, y, x));
}

template <typename Real>
__global__ void __launch_bounds__(kThreads) pooling_kernel(const Problem problem, const Pooling pooling, bool adjoint) {
  const int64_t elements = pooling.elements(problem, adjoint);
  const int64_t item = global_thread() / elements;
  if (item >= problem.shape.batch) return;
  const int64_t index = global_thread() - item * elements;
  adjoint ? pooling.spread<Real>(problem, item, index) : pooling.pool<Real>(problem, item, index);
}

void run_pooling(const Problem& problem, const Pooling& pooling, bool adjoint, const Call& call) {
  if (!pooling.output) return;
  with_accumulator_type(problem.dtype, [&](auto type) {
    launch(call, pooling_kernel<typename decltype(type)::Type>,
           grid_for(problem.shape.batch * pooling.elements(problem, adjoint), kThreads), problem, pooling, adjoint);
  });
}

const char* name_of(Kernel kernel, const Pooling& pooling) {
  if (kernel == Kernel::quads) return pooling.output ? "quads, pooled" : "quads";
  return pooling.output ? "general, pooled" : "general";
}

}  // namespace

void forward_cuda(const Problem& problem, const Pooling& pooling, Call& call) {
  const Kernel kernel = choose_kernel(problem, call.refusals());
  if (!call.start(name_of(kernel, pooling))) return;
  if (kernel == Kernel::quads) {
    forward_by_quads(problem, call);
  } else {
    const Pixels pixels(problem.shape);
    with_accumulator_type(problem.dtype, [&](auto type) {
      launch(call, forward_kernel<typename decltype(type)::Type>, grid_for(pixels.count() * problem.planes(), kThreads),
             problem, pixels);
    });
  }
  run_pooling(problem, pooling, false, call);
}

void backward_cuda(const Problem& problem, const Pooling& pooling, Call& call) {
  const Kernel kernel = choose_kernel(problem, call.refusals());
  if (!call.start(name_of(kernel, pooling))) return;
  run_pooling(problem, pooling, true, call);
  if (kernel == Kernel::quads) return backward_by_quads(problem, pooling, call);
  const Pixels pixels(problem.shape);
  const Grid grid = grid_for(pixels.count() * problem.channels, kThreads);
  with_accumulator_type(problem.dtype, [&](auto type) {
    const auto general = backward_kernel<typename decltype(type)::Type>;
    if (problem.grad_a) launch(call, general, grid, problem, pooling, pixels, false, problem.grad_a);
    if (problem.grad_b) launch(call, general, grid, problem, pooling, pixels, true, problem.grad_b);
  });
}

}  // namespace cost_volume
}  // namespace fatops::detail
