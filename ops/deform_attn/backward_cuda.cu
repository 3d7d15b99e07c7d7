// Runs the chosen backward kernels, and the small ones that the fused form needs before and after them.
#include <optional>

#include "core/copy.h"
#include "deform_attn/head_dim_32.cuh"

namespace fatops::detail::deform_attn {
namespace {

constexpr int kThreads = 256;
constexpr int kSoftmaxLanes = 8;

template <typename Real>
__global__ void softmax_kernel(const FATOPS_GRID_CONSTANT Problem problem, const Backward backward) {
  const int64_t item = lesser(global_thread() / kSoftmaxLanes, problem.items() - 1);
  Softmax<Real> softmax = softmax_over_lanes<Real>(problem, item, kSoftmaxLanes);
  const AnyFloats grad{const_cast<void*>(backward.grad_output), problem.dtype};
  const AnyFloats output{const_cast<void*>(backward.output), problem.dtype};
  Real dot = 0;
  for (int channel = warp_lane() % kSoftmaxLanes; channel < problem.channels; channel += kSoftmaxLanes) {
    dot += grad.load<Real>(item * problem.channels + channel) * output.load<Real>(item * problem.channels + channel);
  }
  softmax.mean_gradient = sum_over_lanes(dot, kSoftmaxLanes);
  if (global_thread() == item * kSoftmaxLanes) static_cast<Softmax<Real>*>(backward.softmaxes)[item] = softmax;
}

template <typename Real>
__global__ void reference_kernel(const FATOPS_GRID_CONSTANT Problem problem, const Backward backward, int64_t count) {
  if (global_thread() < count) backward.store_reference<Real>(problem, global_thread());
}

// Unlike a memset, it lets the next kernel locate its samples meanwhile.
__global__ void zero_kernel(uint32_t* words, int64_t count) {
  pdl_launch_dependents();
  for (int64_t first = 4 * global_thread(); first < count; first += int64_t{4} * gridDim.x * kThreads) {
    if (first + 4 <= count) {
      Pack<uint32_t, 4>{}.store(words + first);
    } else {
      for (int64_t index = first; index < count; ++index) words[index] = 0;
    }
  }
}

static_assert(by_query::kFirstArchToBeatOwners >= kVectorAtomicsArch);

// By `ValueGradient`.
constexpr const char* kNames[] = {"samples only",    "one launch",   "atomics by query",
                                  "atomics by cell", "owner writes", "sorted"};

void list_results(const Problem& problem, bool atomic, Backward& backward) {
  const int64_t samples = problem.items() * problem.points,
                values = problem.batch * problem.pixels * problem.pixel_pitch();
  const DType real = accumulator_dtype(problem.dtype);
  const auto result = [](const AnyFloats& array, int64_t count) {
    return Backward::Result{array.data, array ? count * size_of(array.dtype) : 0};
  };
  backward.results[0] =
      result(atomic ? AnyFloats{backward.sums, real} : AnyFloats{backward.value, problem.dtype}, values);
  backward.results[1] = result(backward.locations, 2 * samples);
  backward.results[2] = result(backward.weights, samples);
  backward.results[3] = result({backward.raw_locations, real}, 2 * samples);
}

template <typename Real>
void run_kernels(const Problem& problem, const Gradients& gradients, Call& call) {
  const ValueGradient method = gradients.value == nullptr
                                   ? ValueGradient::none
                                   : choose_value_gradient(problem, call.deterministic(), call.gpu(), call.refusals());
  const bool atomic = method == ValueGradient::by_query || method == ValueGradient::by_cell;
  const bool at_once = method == ValueGradient::at_once;
  const bool widened = size_of(problem.dtype) != sizeof(Real);
  const int64_t value_count = problem.batch * problem.pixels * problem.pixel_pitch();
  Backward backward{gradients, nullptr, gradients.value, {}};
  if (problem.references) {
    // A 16-bit gradient's own memory is idle until the sums are rounded into it.
    const bool has_room = widened && atomic && problem.items() * int64_t{sizeof(Softmax<Real>)} <= 2 * value_count;
    backward.softmaxes = has_room ? gradients.value : call.scratch<Softmax<Real>>(problem.items());
  }
  if (widened && (atomic || at_once || method == ValueGradient::by_owner))
    backward.sums = call.scratch<Real>(value_count);
  std::optional<ValueGradientBySort> sorted;
  if (method == ValueGradient::by_sort) sorted.emplace(problem, call);
  auto sample_gradients = backward_by_query;
  if (!atomic && !at_once && gradients.wants_samples()) {
    if (problem.window) {
      if (takes_window_by_cell(problem, call.refusals())) sample_gradients = backward_by_cell;
    } else if (takes_head_dim_32(problem, call.refusals())) {
      sample_gradients = sample_gradients_head_dim_32;
    }
  }
  if (!call.start(kNames[static_cast<int>(method)])) return;
  list_results(problem, atomic, backward);

  if (problem.references) {
    launch(call, softmax_kernel<Real>, grid_for(problem.items() * kSoftmaxLanes, kThreads), problem, backward);
  }
  if (at_once) {
    backward_at_once(problem, backward, call);
  } else if (atomic) {
    if (method == ValueGradient::by_cell) {
      fill_bytes(call, backward.sums, 0, value_count * sizeof(Real));
      backward_by_cell(problem, backward, call);
    } else {
      launch(call, zero_kernel, {2 * int64_t{call.gpu().multiprocessors}, kThreads},
             static_cast<uint32_t*>(backward.sums), value_count * int64_t{sizeof(Real) / 4});
      backward_by_query(problem, backward, call);
    }
    if (widened) {
      copy_elements(dense_view(backward.sums, DType::f32, Device::cuda(), {value_count}),
                    dense_view(backward.value, problem.dtype, Device::cuda(), {value_count}), call);
    }
  } else {
    Backward samples_only = backward;
    samples_only.sums = nullptr;
    if (gradients.wants_samples()) sample_gradients(problem, samples_only, call);
    if (method == ValueGradient::by_owner) value_gradient_by_owner(problem, backward, call);
    if (sorted) sorted->run(problem, backward, call);
  }
  if (gradients.references) {
    const int64_t count = problem.batch * problem.queries * problem.reference_levels * problem.reference_size;
    launch(call, reference_kernel<Real>, grid_for(count, kThreads), problem, backward, count);
  }
}

}  // namespace

void backward_cuda(const Problem& problem, const Gradients& gradients, Call& call) {
  with_accumulator_type(problem.dtype,
                        [&](auto type) { run_kernels<typename decltype(type)::Type>(problem, gradients, call); });
}

}  // namespace fatops::detail::deform_attn
