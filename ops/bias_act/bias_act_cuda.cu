// Both directions are bound by memory. A thread moves aligned packs of the flat array, whatever its shape; only the
// last pack can be ragged.
#include "bias_act/functions.h"
#include "bias_act/plan.h"
#include "bias_act/tuning.h"
#include "core/cuda/divisor.cuh"
#include "core/cuda/marker.cuh"
#include "core/cuda/packs.cuh"

namespace fatops::detail {

template const void* marker_kernel<Operator::bias_act>();

namespace activation {
namespace {

template <typename T>
constexpr int kPack = pack_size(sizeof(T));
template <typename T>
using PieceBits = std::conditional_t<kPack<T> == 8, uint16_t, uint8_t>;

struct ScalarMath {
  template <typename Real>
  static __host__ __device__ Real exp(Real x) {
    return ::exp(x);
  }
  template <typename Real>
  static __host__ __device__ Real expm1(Real x) {
    return ::expm1(x);
  }
  template <typename Real>
  static __host__ __device__ Real log1p(Real x) {
    return ::log1p(x);
  }
};

// Not inlined: one copy serves every element of a pack.
template <typename Real>
__device__ __noinline__ Curve<Real> curve_at(Activation activation, Real t, bool second) {
  return smooth_curve<ScalarMath, Real>(activation, t, second);
}

template <typename T>
__device__ __noinline__ Pack<T, kPack<T>> load_ragged(const T* from, int count) {
  T elements[kPack<T>] = {};
  for (int index = 0; index < count; ++index) elements[index] = from[index];
  return bit_cast<Pack<T, kPack<T>>>(elements);
}

template <typename T>
__device__ __noinline__ void store_ragged(T* to, Pack<T, kPack<T>> pack, int begin, int end) {
  for (int index = begin; index < end; ++index) to[index] = reinterpret_cast<const T*>(&pack)[index];
}

// The pack at element `first` of an array of `count`; zeros beyond its end.
template <typename T>
__device__ __forceinline__ Pack<T, kPack<T>> load_pack(const void* array, int64_t first, int64_t count) {
  const T* from = static_cast<const T*>(array) + first;
  if (first + kPack<T> <= count) return Pack<T, kPack<T>>::load_constant(from);
  return first < count ? load_ragged(from, static_cast<int>(count - first)) : Pack<T, kPack<T>>{};
}

// Stores the elements of the pack at `first` that lie in [begin, end).
template <typename T>
__device__ __forceinline__ void store_pack(void* array, int64_t first, int64_t begin, int64_t end,
                                           const Accumulator<T> (&values)[kPack<T>]) {
  T* to = static_cast<T*>(array) + first;
  if (first >= begin && first + kPack<T> <= end) return store_narrowed(to, values);
  store_ragged(to, narrow_pack<T>(values), static_cast<int>(greater<int64_t>(begin - first, 0)),
               static_cast<int>(lesser<int64_t>(end - first, kPack<T>)));
}

// Finds the bias of each element of a pack.
struct BiasIndexer {
  Divisor inner;
  Divisor channels;
  bool narrow_indices;

  explicit BiasIndexer(const Problem& problem) : narrow_indices(problem.count <= INT32_MAX) {
    if (!narrow_indices || problem.count == 0) return;
    inner = Divisor(problem.inner);
    channels = Divisor(problem.channels);
  }

  // Returns how many elements there are from `first` to the next change of channel.
  template <typename T>
  __device__ __forceinline__ int64_t load(const Problem& problem, int64_t first,
                                          Accumulator<T> (&bias)[kPack<T>]) const {
    using Real = Accumulator<T>;
    Place place{};
    if (narrow_indices) {
      auto rest = static_cast<int>(first);
      place.left = problem.inner - inner.split(rest);
      place.channel = channels.split(rest);
    } else {
      place = wide_place(first, problem.inner, problem.channels);
    }
    if (place.left >= kPack<T>) {
      const Real value = problem.bias.load<Real>(place.channel);
#pragma unroll
      for (Real& element : bias) element = value;
    } else if (problem.inner == 1 && problem.channels % kPack<T> == 0 && problem.bias.dtype == problem.dtype) {
      load_widened(static_cast<const T*>(problem.bias.data) + place.channel, bias);
    } else {
      const Spread<Real, kPack<T>> mixed = spread<Real, kPack<T>>(problem.bias, place, problem.inner, problem.channels);
#pragma unroll
      for (int index = 0; index < kPack<T>; ++index) bias[index] = mixed.of[index];
    }
    return place.left;
  }

 private:
  struct Place {
    int64_t channel;
    int64_t left;  // Elements before the channel changes.
  };
  template <typename Real, int N>
  struct Spread {
    Real of[N];
  };

  static __device__ __noinline__ Place wide_place(int64_t first, int64_t inner, int64_t channels) {
    return {first / inner % channels, inner - first % inner};
  }

  template <typename Real, int N>
  static __device__ __noinline__ Spread<Real, N> spread(AnyFloats bias, Place place, int64_t inner, int64_t channels) {
    Spread<Real, N> result;
#pragma unroll
    for (Real& element : result.of) {
      element = bias.load<Real>(place.channel);
      if (--place.left == 0) place = {place.channel + 1 == channels ? 0 : place.channel + 1, inner};
    }
    return result;
  }
};

// Returns the pack's bits of `pieces`.
template <typename T, bool Smooth, typename Real>
__device__ __forceinline__ unsigned activate(const Problem& problem, const Pack<T, kPack<T>>& pack,
                                             const Real (&bias)[kPack<T>], Real (&values)[kPack<T>]) {
  const Scalars<Real> scalars(problem);
  unsigned bits = 0;
  widen_pack(pack, values);
#pragma unroll
  for (int index = 0; index < kPack<T>; ++index) {
    const Real t = values[index] + bias[index];
    const Real value = Smooth ? scalars.gain * curve_at(problem.activation, t, false).value : scalars.piecewise(t);
    const bool cut = fabs(value) > scalars.clamp;
    values[index] = cut ? copysign(scalars.clamp, value) : value;
    if (!(t > 0)) bits |= kBelowZero << 2 * index;
    if (cut) bits |= kClamped << 2 * index;
  }
  return bits;
}

// The elements from one of a thread's packs to the next.
template <typename T>
constexpr int64_t kForwardStep = int64_t{kThreads} * kPack<T>;

// Finding the bias and the array's end for every pack would take as many instructions as the activation does, and in 16
// bits they are the limit. `is_periodic` says that the channels repeat after a step, as is usual with channels last.
template <typename T, bool Smooth>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const Problem problem, const BiasIndexer indexer, const bool is_periodic) {
  using Real = Accumulator<T>;
  constexpr int kLoads = kForwardLoads<T, Smooth>;
  constexpr int64_t kStep = kForwardStep<T>, kReach = (kLoads - 1) * kStep + kPack<T>;
  const int64_t first_pack = int64_t{blockIdx.x} * kLoads * kThreads + threadIdx.x, start = first_pack * kPack<T>;
  const auto save_pieces = [&](int load, unsigned bits) {
    if (Smooth || problem.pieces == nullptr) return;
    reinterpret_cast<PieceBits<T>*>(problem.pieces)[first_pack + int64_t{load} * kThreads] =
        static_cast<PieceBits<T>>(bits);
  };
  Real bias[kPack<T>] = {}, values[kPack<T>];

  if (kLoads > 1 && start + kReach <= problem.count) {
    Pack<T, kPack<T>> packs[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      packs[load] = Pack<T, kPack<T>>::load_constant(static_cast<const T*>(problem.x) + start + load * kStep);
    }
    const bool keeps_bias = !problem.bias || indexer.load<T>(problem, start, bias) >= kReach || is_periodic;
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (load > 0 && !keeps_bias) indexer.load<T>(problem, start + load * kStep, bias);
      save_pieces(load, activate<T, Smooth>(problem, packs[load], bias, values));
      store_narrowed(static_cast<T*>(problem.result) + start + load * kStep, values);
    }
    return;
  }
#pragma unroll 1
  for (int load = 0; load < kLoads; ++load) {
    const int64_t first = start + load * kStep;
    unsigned bits = 0;
    if (first < problem.count) {
      const Pack<T, kPack<T>> pack = load_pack<T>(problem.x, first, problem.count);
      if (problem.bias) indexer.load<T>(problem, first, bias);
      bits = activate<T, Smooth>(problem, pack, bias, values);
      store_pack<T>(problem.result, first, 0, problem.count, values);
      if (problem.count - first < kPack<T>) bits &= (1U << 2 * (problem.count - first)) - 1;
    }
    if (first < round_up(problem.count, 8)) save_pieces(load, bits);
  }
}

// One pack of the backward pass. `FromInput` recomputes the activation from x; otherwise `pieces` says it all.
template <typename T, bool FromInput>
struct GradientPack {
  using Real = Accumulator<T>;
  Pack<T, kPack<T>> grad;
  std::conditional_t<FromInput, Pack<T, kPack<T>>, unsigned> saved;

  __device__ __forceinline__ void load(const Problem& problem, int64_t first, int64_t end) {
    grad = load_pack<T>(problem.grad, first, first < end ? problem.count : 0);
    if constexpr (FromInput) {
      saved = load_pack<T>(problem.x, first, first < end ? problem.count : 0);
    } else {
      const auto* pieces = reinterpret_cast<const PieceBits<T>*>(problem.pieces);
      saved = pieces != nullptr && first < end ? __ldg(pieces + first / kPack<T>) : 0;
    }
  }

  __device__ __forceinline__ void compute(const Problem& problem, const BiasIndexer& indexer, int64_t first,
                                          Real (&results)[kPack<T>]) const {
    const Scalars<Real> scalars(problem);
    widen_pack(grad, results);
    if constexpr (FromInput) {
      Real bias[kPack<T>] = {};
      if (problem.bias) indexer.load<T>(problem, first, bias);
      Real inputs[kPack<T>];
      widen_pack(saved, inputs);
#pragma unroll
      for (int index = 0; index < kPack<T>; ++index) {
        const Real t = inputs[index] + bias[index];
        results[index] =
            problem.smooth()
                ? scalars.smooth_gradient(results[index], curve_at(problem.activation, t, problem.order == 2))
                : scalars.piecewise_gradient(results[index], t > 0, scalars.is_clamped(scalars.piecewise(t)) != 0);
      }
    } else {
#pragma unroll
      for (int index = 0; index < kPack<T>; ++index) {
        results[index] = scalars.piecewise_gradient(results[index], (saved & kBelowZero << 2 * index) == 0,
                                                    (saved & kClamped << 2 * index) != 0);
      }
    }
  }
};

// The bias gradient's partial sums are [outer, channels, inner] in scratch, and a second kernel adds them in order.
// There is no `data` if no gradient is wanted, or if the columns' sums are the gradient itself.
struct PartialSums {
  void* data;
  int64_t outer;
  int64_t inner;
};

// For long runs of one channel: a warp takes a stretch of a run, and leaves one partial sum.
template <typename T, bool FromInput>
__global__ void __launch_bounds__(kThreads)
    backward_runs_kernel(const Problem problem, const BiasIndexer indexer, const PartialSums sums, int64_t stretch) {
  using Real = Accumulator<T>;
  constexpr int kLoads = kBackwardLoads<FromInput>;
  constexpr int64_t kWarpStep = int64_t{kWarpSize} * kPack<T>;
  const int64_t warp = global_thread() / kWarpSize;
  const int64_t run = warp / sums.inner;
  if (run >= sums.outer * problem.channels) return;
  const int64_t run_start = run * problem.inner;
  const int64_t aligned = run_start / kPack<T> * kPack<T> + (warp - run * sums.inner) * stretch;
  const int64_t begin = greater(aligned, run_start);
  const int64_t end = lesser(aligned + stretch, run_start + problem.inner);
  Real sum = 0;
#pragma unroll 1
  for (int64_t base = aligned + warp_lane() * kPack<T>; base < end; base += kLoads * kWarpStep) {
    GradientPack<T, FromInput> packs[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) packs[load].load(problem, base + load * kWarpStep, end);
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int64_t first = base + load * kWarpStep;
      if (first >= end) break;
      Real results[kPack<T>];
      packs[load].compute(problem, indexer, first, results);
      store_pack<T>(problem.result, first, begin, end, results);
      const auto low = static_cast<int>(begin - first);
      const auto high = static_cast<int>(end - first);
#pragma unroll
      for (int index = 0; index < kPack<T>; ++index) sum += index >= low && index < high ? results[index] : 0;
    }
  }
  sum = sum_over_lanes(sum);
  if (sums.data != nullptr && warp_lane() == 0) static_cast<Real*>(sums.data)[warp] = sum;
}

// For short runs, channels_last among them. The grid's threads are a multiple of the channels' period, so a thread
// that strides by the grid always meets the same channels and keeps a sum for each element of its pack.
template <typename T, bool FromInput>
__global__ void __launch_bounds__(kColumnThreads, kColumnBlocksPerSm)
    backward_columns_kernel(const Problem problem, const BiasIndexer indexer, const PartialSums sums, int64_t stride) {
  using Real = Accumulator<T>;
  constexpr int kLoads = kBackwardLoads<FromInput>;
  const int64_t column = global_thread() * kPack<T>;
  if (column >= stride) return;
  Real column_sums[kPack<T>] = {};
#pragma unroll 1
  for (int64_t base = column; base < problem.count; base += kLoads * stride) {
    GradientPack<T, FromInput> packs[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) packs[load].load(problem, base + load * stride, problem.count);
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int64_t first = base + load * stride;
      if (first >= problem.count) break;
      Real results[kPack<T>];
      packs[load].compute(problem, indexer, first, results);
      store_pack<T>(problem.result, first, 0, problem.count, results);
      const auto valid = static_cast<int>(lesser<int64_t>(problem.count - first, kPack<T>));
#pragma unroll
      for (int index = 0; index < kPack<T>; ++index) column_sums[index] += index < valid ? results[index] : 0;
    }
  }
  if (sums.data != nullptr) return store_narrowed(static_cast<Real*>(sums.data) + column, column_sums);
  if (!problem.grad_bias) return;
#pragma unroll
  for (int index = 0; index < kPack<T>; ++index) problem.grad_bias.store(column + index, column_sums[index]);
}

// A block adds up one channel.
template <typename Real>
__global__ void __launch_bounds__(kColumnThreads) bias_gradient_kernel(const Problem problem, const PartialSums sums) {
  __shared__ Real warp_sums[kColumnThreads / kWarpSize];
  const auto* channel = static_cast<const Real*>(sums.data) + blockIdx.x * sums.inner;
  const auto inner = static_cast<unsigned>(sums.inner);
  Real sum = 0;
#pragma unroll 4
  for (unsigned index = threadIdx.x; index < sums.outer * inner; index += kColumnThreads) {
    sum += channel[index / inner * problem.channels * inner + index % inner];
  }
  sum = sum_over_lanes(sum);
  if (warp_lane() == 0) warp_sums[block_thread() / kWarpSize] = sum;
  __syncthreads();
  sum = sum_over_lanes(warp_sums[warp_lane() % (kColumnThreads / kWarpSize)], kColumnThreads / kWarpSize);
  if (threadIdx.x == 0) problem.grad_bias.store(blockIdx.x, sum);
}

template <typename T, bool FromInput>
void run_backward(const Problem& problem, Call& call) {
  using Real = Accumulator<T>;
  const auto [by_runs, step, outer, inner] = plan_backward(problem, call.gpu());
  PartialSums sums{nullptr, outer, inner};
  const int64_t partials = sums.outer * problem.channels * sums.inner;
  const bool adds_partials = problem.grad_bias && (by_runs || partials != problem.channels);
  if (adds_partials) sums.data = call.scratch<Real>(partials);
  if (!call.start(by_runs ? "runs" : "columns")) return;
  launch(call, by_runs ? backward_runs_kernel<T, FromInput> : backward_columns_kernel<T, FromInput>,
         by_runs ? grid_for(partials * kWarpSize, kThreads) : grid_for(step / kPack<T>, kColumnThreads), problem,
         BiasIndexer(problem), sums, step);
  if (adds_partials) launch(call, bias_gradient_kernel<Real>, {problem.channels, kColumnThreads}, problem, sums);
}

template <typename T, bool Smooth>
void run_forward(const Problem& problem, Call& call) {
  if (!call.start(Smooth ? "smooth" : "piecewise")) return;
  const int64_t threads = ceil_div(problem.count, kPack<T> * kForwardLoads<T, Smooth>);
  const bool is_periodic = problem.count == 0 || kForwardStep<T> % (problem.channels * problem.inner) == 0;
  launch(call, forward_kernel<T, Smooth>, grid_for(threads, kThreads), problem, BiasIndexer(problem), is_periodic);
}

}  // namespace

void forward_cuda(const Problem& problem, Call& call) {
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    (problem.smooth() ? run_forward<T, true> : run_forward<T, false>)(problem, call);
  });
}

void backward_cuda(const Problem& problem, Call& call) {
  if (problem.is_zero()) {
    if (!call.start("zeros")) return;
    const AnyFloats& grad_bias = problem.grad_bias;
    fill_bytes(call, problem.result, 0, problem.count * size_of(problem.dtype));
    return fill_bytes(call, grad_bias.data, 0, grad_bias ? problem.channels * size_of(grad_bias.dtype) : 0);
  }
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    (problem.x != nullptr ? run_backward<T, true> : run_backward<T, false>)(problem, call);
  });
}

}  // namespace activation
}  // namespace fatops::detail
