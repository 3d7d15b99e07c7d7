// Splits a modulated weight in two launches: the sums and both scales, and then the shared weight.
#include "core/cuda/packs.cuh"
#include "modulated_conv2d/problem.h"

namespace fatops::detail::modulated {
namespace {

constexpr int kThreads = 256;

// A block for each output channel, and in it a warp for each image. `energies` is [O, I].
template <typename Real>
__global__ void __launch_bounds__(kThreads) scales_kernel(const WeightProblem problem, Real* energies, Real* divisors) {
  pdl_launch_dependents();
  const int64_t output = blockIdx.x, inputs = problem.inputs;
  Real* energy = energies + output * inputs;
  for (int64_t input = block_thread(); input < inputs; input += kThreads)
    energy[input] = problem.energy_of<Real>(output, input);
  __syncthreads();
  // Without images, the first warp still finds the weight's divisor.
  for (int64_t image = block_warp(); image < greater<int64_t>(problem.batch, 1); image += kThreads / kWarpSize) {
    const Real* styles = problem.styles.as<Real>() + image * inputs;
    Real total = 0, modulated = 0, largest = 0;
#pragma unroll 8
    for (int64_t input = warp_lane(); input < inputs; input += kWarpSize) {
      const Real style = problem.batch > 0 ? __ldg(styles + input) : 0;
      total += energy[input];
      modulated += energy[input] * (style * style);
      largest = greater<Real>(largest, fabs(style));
    }
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
      largest = greater(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    const Real of_weight = problem.weight_divisor(sum_over_lanes(total)), of_styles = problem.style_divisor(largest);
    const Real scale = problem.output_scale_of(of_weight * of_styles, sum_over_lanes(modulated));
    if (image == 0 && warp_lane() == 0) divisors[output] = of_weight;
    if (problem.batch == 0) return;
    if (warp_lane() == 0) problem.output_scale.as<Real>()[image * problem.outputs + output] = scale;
    for (int64_t input = output * kWarpSize + warp_lane(); input < inputs; input += problem.outputs * kWarpSize)
      problem.input_scale.as<Real>()[image * inputs + input] = styles[input] / of_styles;
  }
}

// A thread for each pair of channels, in the order in which they are written.
template <typename Real>
__global__ void __launch_bounds__(kThreads) shared_kernel(const WeightProblem problem, const Real* divisors) {
  const bool by_outputs = problem.output_stride < problem.input_stride;
  const int64_t run = by_outputs ? problem.padded_outputs : problem.padded_inputs;
  const int64_t slow = global_thread() / run, fast = global_thread() - slow * run;
  const int64_t output = by_outputs ? fast : slow, input = by_outputs ? slow : fast;
  pdl_wait();
  if (output >= problem.padded_outputs || input >= problem.padded_inputs) return;
  problem.write_shared(output, input, output < problem.outputs ? __ldcg(divisors + output) : 1);
}

}  // namespace

void split_weight_cuda(const WeightProblem& problem, Call& call) {
  with_accumulator_type(problem.shared.dtype, [&](auto type) {
    using Real = typename decltype(type)::Type;
    Real* energies = call.scratch<Real>(problem.outputs * problem.inputs);
    Real* divisors = call.scratch<Real>(problem.outputs);
    if (!call.start("output channels")) return;
    launch(call, scales_kernel<Real>, {problem.outputs, kThreads}, problem, energies, divisors);
    launch(call, shared_kernel<Real>, grid_for(problem.padded_outputs * problem.padded_inputs, kThreads).with_pdl(),
           problem, divisors);
  });
}

}  // namespace fatops::detail::modulated
