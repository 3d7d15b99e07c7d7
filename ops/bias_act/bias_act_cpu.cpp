// Both directions go through the flat array in blocks. A block's bias is first spread into a buffer, so that the
// arithmetic is one vector loop whatever the layout, and its bias gradient is gathered from a buffer likewise.
#include "bias_act/functions.h"
#include "core/simd_math.h"
#include "core/threads.h"

namespace fatops::detail::activation {
namespace {

constexpr int64_t kBlock = 1024;
constexpr int64_t kLeastPerTask = 32 * kBlock;
// Bounds the partial sums of the bias gradient. It is not the thread count, so results do not depend on that.
constexpr int64_t kMaxTasks = 256;

// Calls `body(offset, length, channel)` on the stretches of a block in which the channel is constant or, if `inner`
// is 1, in which it counts up from `channel`.
template <typename Body>
FATOPS_INLINE void for_stretches(const Problem& problem, int64_t first, int64_t count, const Body& body) {
  const int64_t period = problem.inner == 1 ? problem.channels : problem.inner;
  int64_t channel = first / problem.inner % problem.channels;
  int64_t length = period - first % period;
  for (int64_t offset = 0; offset < count; offset += length, length = period) {
    body(offset, lesser(length, count - offset), channel);
    channel = problem.inner == 1 || channel + 1 == problem.channels ? 0 : channel + 1;
  }
}

template <typename Real>
struct BiasSpreader {
  bool converts;  // Otherwise a call needs no workspace, and so only one trip.
  Real* values;

  BiasSpreader(const Problem& problem, Call& call)
      : converts(problem.bias && problem.bias.dtype != accumulator_dtype(problem.dtype)),
        values(converts ? call.scratch<Real>(problem.channels) : static_cast<Real*>(problem.bias.data)) {}

  void prepare(const Problem& problem) const {
    for (int64_t channel = 0; converts && channel < problem.channels; ++channel) {
      values[channel] = problem.bias.load<Real>(channel);
    }
  }

  // `block` has a vector to spare at its end.
  void spread(const Problem& problem, int64_t first, int64_t count, Real* block) const {
    if (values == nullptr) return;
    for_stretches(problem, first, count, [&](int64_t offset, int64_t length, int64_t channel) {
      if (problem.inner == 1) return static_cast<void>(memcpy(block + offset, values + channel, length * sizeof(Real)));
      for (int64_t index = 0; index < length; index += kLanes<Real>)
        store(block + offset + index, splat(values[channel]));
    });
  }
};

// Each lane's place in the bits of `pieces`.
template <typename Real>
FATOPS_INLINE Mask<Real> lane_bits(unsigned bit) {
  Mask<Real> bits{};
  for (int lane = 0; lane < kLanes<Real>; ++lane) bits[lane] = static_cast<int32_t>(bit << 2 * lane);
  return bits;
}

// Eight elements or more fill whole units of `pieces`, so narrow vectors go several to a step.
template <typename Real>
constexpr int kStep = greater(kLanes<Real>, 8);

template <typename T>
void forward_block(const Problem& problem, int64_t first, int64_t count, const Accumulator<T>* bias) {
  using Real = Accumulator<T>;
  const Scalars<Real> scalars(problem);
  const T* x = static_cast<const T*>(problem.x) + first;
  T* y = static_cast<T*>(problem.result) + first;
  uint8_t* pieces = problem.pieces;
  if (problem.smooth()) {
    for (int64_t index = 0; index < count; index += kLanes<Real>) {
      const Vector<Real> t = load(x + index, count - index) + load(bias + index);
      const auto curve = smooth_curve<VectorMath, Real>(problem.activation, t, false);
      store(y + index, scalars.clamped(scalars.gain * curve.value), count - index);
    }
    return;
  }
  const Mask<Real> below_bits = lane_bits<Real>(kBelowZero);
  const Mask<Real> clamped_bits = lane_bits<Real>(kClamped);
  for (int64_t step = 0; step < count; step += kStep<Real>) {
    uint32_t bits = 0;
    for (int64_t index = step; index < step + kStep<Real> && index < count; index += kLanes<Real>) {
      const Vector<Real> t = load(x + index, count - index) + load(bias + index);
      const Vector<Real> value = scalars.piecewise(t);
      store(y + index, scalars.clamped(value), count - index);
      if (pieces == nullptr) continue;
      const Mask<Real> lanes = (~(t > 0) & below_bits) | (scalars.is_clamped(value) & clamped_bits);
      bits |= static_cast<uint32_t>(fold_lanes(lanes, [](auto a, auto b) { return a | b; })) << 2 * (index - step);
    }
    if (pieces == nullptr) continue;
    if (count - step >= kStep<Real>) {
      memcpy(pieces + (first + step) / 4, &bits, kStep<Real> / 4);
    } else {
      bits &= (1U << 2 * (count - step)) - 1;
      memcpy(pieces + (first + step) / 4, &bits, round_up(count - step, 8) / 4);
    }
  }
}

// Leaves the unrounded results in `unrounded`.
template <typename T>
void backward_block(const Problem& problem, int64_t first, int64_t count, const Accumulator<T>* bias,
                    Accumulator<T>* unrounded) {
  using Real = Accumulator<T>;
  const Scalars<Real> scalars(problem);
  const T* grads = static_cast<const T*>(problem.grad) + first;
  T* results = static_cast<T*>(problem.result) + first;
  const auto each_vector = [&](const auto& gradient_of) {
    for (int64_t index = 0; index < count; index += kLanes<Real>) {
      const Vector<Real> result = gradient_of(index, load(grads + index, count - index));
      store(results + index, result, count - index);
      store(unrounded + index, result);
    }
  };
  if (problem.is_zero()) return each_vector([](int64_t, Vector<Real>) { return Vector<Real>{}; });
  if (problem.pieces != nullptr) {
    uint8_t pieces[kBlock / 4 + sizeof(uint32_t)] = {};
    memcpy(pieces, problem.pieces + first / 4, ceil_div(count, 4));
    const Mask<Real> below_bits = lane_bits<Real>(kBelowZero);
    const Mask<Real> clamped_bits = lane_bits<Real>(kClamped);
    return each_vector([&](int64_t index, Vector<Real> grad) {
      const Mask<Real> bits = Mask<Real>{} + (load_bytes<int32_t>(pieces + index / 4) >> 2 * (index % 4));
      return scalars.piecewise_gradient(grad, (bits & below_bits) == 0, (bits & clamped_bits) != 0);
    });
  }
  if (problem.x == nullptr) return each_vector([&](int64_t, Vector<Real> grad) { return grad * scalars.gain; });
  each_vector([&](int64_t index, Vector<Real> grad) {
    const Vector<Real> t = load(static_cast<const T*>(problem.x) + first + index, count - index) + load(bias + index);
    if (!problem.smooth()) return scalars.piecewise_gradient(grad, t > 0, scalars.is_clamped(scalars.piecewise(t)));
    return scalars.smooth_gradient(grad, smooth_curve<VectorMath, Real>(problem.activation, t, problem.order == 2));
  });
}

template <typename Real>
void add_to_channels(const Problem& problem, int64_t first, int64_t count, const Real* block, double* sums) {
  for_stretches(problem, first, count, [&](int64_t offset, int64_t length, int64_t channel) {
    if (problem.inner == 1) {
      for (int64_t index = 0; index < length; ++index) sums[channel + index] += block[offset + index];
      return;
    }
    Vector<Real> sum{};
    for (int64_t index = 0; index < length; index += kLanes<Real>) sum += load(block + offset + index, length - index);
    sums[channel] += sum_lanes(sum);
  });
}

template <typename T>
void forward(const Problem& problem, Call& call) {
  using Real = Accumulator<T>;
  const BiasSpreader<Real> spreader(problem, call);
  if (!call.start("flat blocks")) return;
  spreader.prepare(problem);
  parallel_ranges(call.threads(), problem.count, kLeastPerTask, [&](int64_t begin, int64_t end, int) {
    alignas(64) Real bias[kBlock + kLanes<Real>] = {};
    for (int64_t first = begin; first < end; first += kBlock) {
      spreader.spread(problem, first, lesser(kBlock, end - first), bias);
      forward_block<T>(problem, first, lesser(kBlock, end - first), bias);
    }
  });
}

template <typename T>
void backward(const Problem& problem, Call& call) {
  using Real = Accumulator<T>;
  const BiasSpreader<Real> spreader(problem, call);
  const int64_t channels = problem.grad_bias ? problem.channels : 0;
  const int64_t least = greater(kLeastPerTask, 16 * channels);
  const int64_t per_task = round_up(greater(least, ceil_div(problem.count, kMaxTasks)), kBlock);
  const int64_t tasks = ceil_div(problem.count, per_task);
  auto* partial_sums = call.scratch<double>(tasks * channels);
  if (!call.start("flat blocks")) return;
  spreader.prepare(problem);
  parallel_ranges(call.threads(), problem.count, per_task, [&](int64_t begin, int64_t end, int) {
    alignas(64) Real bias[kBlock + kLanes<Real>] = {};
    alignas(64) Real unrounded[kBlock];
    double* sums = partial_sums + begin / per_task * channels;
    for (int64_t channel = 0; channel < channels; ++channel) sums[channel] = 0;
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t count = lesser(kBlock, end - first);
      spreader.spread(problem, first, count, bias);
      backward_block<T>(problem, first, count, bias, unrounded);
      if (channels > 0) add_to_channels(problem, first, count, unrounded, sums);
    }
  });
  for (int64_t channel = 0; channel < channels; ++channel) {
    double sum = 0;
    for (int64_t task = 0; task < tasks; ++task) sum += partial_sums[task * channels + channel];
    problem.grad_bias.store(channel, sum);
  }
}

}  // namespace

template <>
void forward_cpu<kIsa>(const Problem& problem, Call& call) {
  with_float_type(problem.dtype, [&](auto type) { forward<typename decltype(type)::Type>(problem, call); });
}

template <>
void backward_cpu<kIsa>(const Problem& problem, Call& call) {
  with_float_type(problem.dtype, [&](auto type) { backward<typename decltype(type)::Type>(problem, call); });
}

}  // namespace fatops::detail::activation
