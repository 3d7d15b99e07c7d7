// Runs a plan on the GPU.
#include "core/cuda/marker.cuh"
#include "core/layout.h"
#include "sparse_conv/cublas.h"
#include "sparse_conv/kernels.cuh"
#include "sparse_conv/tuning.h"

namespace fatops::detail {

template const void* marker_kernel<Operator::sparse_conv>();

namespace convolution {
namespace {

// The epilogue after cuBLAS, in place.
template <typename Real>
__global__ void epilogue_kernel(const GatherProblem problem) {
  const int64_t row = global_thread() / problem.n;
  const auto column = static_cast<int>(global_thread() - row * problem.n);
  if (row >= problem.m) return;
  Real& element = problem.d.row<Real>(row)[column];
  element = problem.epilogue.apply<Real>(element, row, column);
}

void multiply_with_cublas(const GatherProblem& problem, DType dtype, const char* name, Call& call) {
  constexpr int kThreads = 256;
  void* workspace = call.scratch_bytes(tuning::kCublasWorkspaceBytes, 1);
  if (!call.start(name)) return;
  cublas_gemm(problem, dtype, workspace, tuning::kCublasWorkspaceBytes, call.stream());
  if (problem.epilogue.is_empty()) return;
  launch(call, dtype == DType::f64 ? epilogue_kernel<double> : epilogue_kernel<float>,
         grid_for(int64_t{problem.m} * problem.n, kThreads), problem);
}

}  // namespace

void convolve_cuda(const Problem& problem, Call& call) {
  const Plan plan = make_plan(problem, call.allows_tf32(), call.gpu(), has_cublas, call.refusals());
  const WeightGradient weight_gradient(problem.weight, plan.weight, call);
  PdlChain chain;
  if (plan.gather.math != Math::portable) {
    const TensorGather gather(problem, plan.gather, call);
    if (!call.start(plan.name)) return;
    gather.run(call, chain);
    return weight_gradient.run(call, chain, Overlap::with_previous);
  }
  GatherProblem gather = problem.gather;
  if (plan.is_thin) {
    gather.b = call.input(swap_axes(problem.b, 1, 2), problem.dtype).data;
    if (!call.start(plan.name)) return;
    // The weight's gradient has the longer chain of latencies. A room's first layer takes 29.4 us so, and 31.1 the
    // other way round.
    weight_gradient.run(call, chain, Overlap::with_next);
    return launch_thin_gather(gather, problem.dtype, chain, call);
  }
  if (gather.d) gather.b = call.input(problem.b, problem.dtype).data;
  if (plan.uses_cublas) return multiply_with_cublas(gather, problem.dtype, plan.name, call);
  if (!call.start(plan.name)) return;
  if (gather.d) launch_portable_gather(gather, problem.dtype, plan.gather, call);
  weight_gradient.run(call, chain, Overlap::none);
}

}  // namespace convolution
}  // namespace fatops::detail
