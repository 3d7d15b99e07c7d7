// Chooses the backward kernels, and runs the small ones that the fused form needs before and after them.
#include <optional>

#include "core/copy.h"
#include "deform_attn/usual_heads.cuh"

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

enum class Method : int { no_value, by_query, by_cell, by_owner, by_sort };
constexpr const char* kMethodNames[] = {"samples only", "atomics by query", "atomics by cell", "owner writes",
                                        "sorted"};

// With this little to zero and to add, one pass over the samples is quicker than the owners' two.
bool is_quicker_by_query(const Problem& problem, const Call& call) {
  return problem.dtype == DType::f32 && !call.deterministic() && call.gpu().image.arch >= kVectorAtomicsArch &&
         problem.batch * problem.pixels * problem.pixel_pitch() <= 3 << 20 &&
         problem.items() * problem.points <= (5 << 18) / greater(problem.channels, 1);
}

Method choose_method(const Problem& problem, const Gradients& gradients, const Call& call) {
  if (gradients.value == nullptr) return Method::no_value;
  if (problem.queries == 0 || problem.points == 0) return Method::by_query;
  if (suits_value_gradient_by_owner(problem, call))
    return is_quicker_by_query(problem, call) ? Method::by_query : Method::by_owner;
  if (call.deterministic()) return Method::by_sort;
  return suits_backward_by_cell(problem) ? Method::by_cell : Method::by_query;
}

template <typename Real>
void run_backward(const Problem& problem, const Gradients& gradients, Call& call) {
  const Method method = choose_method(problem, gradients, call);
  const bool atomic = method == Method::by_query || method == Method::by_cell;
  const bool widened = size_of(problem.dtype) != sizeof(Real);
  const int64_t value_count = problem.batch * problem.pixels * problem.pixel_pitch();
  Backward backward{gradients, nullptr, gradients.value};
  if (problem.references) {
    // A 16-bit gradient's own memory is idle until the sums are rounded into it.
    const bool has_room = widened && atomic && problem.items() * int64_t{sizeof(Softmax<Real>)} <= 2 * value_count;
    backward.softmaxes = has_room ? gradients.value : call.scratch<Softmax<Real>>(problem.items());
  }
  if (widened && (atomic || method == Method::by_owner)) backward.sums = call.scratch<Real>(value_count);
  std::optional<ValueGradientBySort> sorted;
  if (method == Method::by_sort) sorted.emplace(problem, call);
  if (!call.start(kMethodNames[static_cast<int>(method)])) return;

  if (problem.references) {
    launch(call, softmax_kernel<Real>, grid_for(problem.items() * kSoftmaxLanes, kThreads), problem, backward);
  }
  if (atomic) {
    if (method == Method::by_cell) {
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
    const auto sample_gradients = has_usual_heads(problem) ? sample_gradients_usual_heads : backward_by_query;
    if (gradients.wants_samples()) sample_gradients(problem, {gradients, backward.softmaxes, nullptr}, call);
    if (method == Method::by_owner) value_gradient_by_owner(problem, backward, call);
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
                        [&](auto type) { run_backward<typename decltype(type)::Type>(problem, gradients, call); });
}

}  // namespace fatops::detail::deform_attn
