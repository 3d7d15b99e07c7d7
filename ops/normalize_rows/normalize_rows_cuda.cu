// A thread keeps a few channels' statistics in registers, and takes every so-manyth row.
#include "core/cuda/packs.cuh"
#include "normalize_rows/problem.h"

namespace fatops::detail::normalization {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadsPerSm = 1024;
constexpr int kInFlight = 4;

template <typename Real, int N>
__device__ __forceinline__ void load_channels(const AnyFloats& array, int first, Real absent, Real (&values)[N]) {
#pragma unroll
  for (Real& value : values) value = absent;
  if (!array) return;
  with_elements(array, [&](const auto* elements) {
#pragma unroll
    for (int index = 0; index < N; ++index) values[index] = static_cast<Real>(widen(elements[first + index]));
  });
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) normalize_kernel(const Problem problem, int rows_at_once) {
  using Real = Accumulator<T>;
  const auto thread = static_cast<unsigned>(global_thread());
  const auto first_row = static_cast<int>(thread / (problem.channels / N));
  const auto channel = static_cast<int>(thread % (problem.channels / N) * N);
  if (first_row >= rows_at_once) return;
  Real means[N], variances[N], scales[N], biases[N];
  load_channels<Real>(problem.mean, channel, 0, means);
  load_channels<Real>(problem.variance, channel, 1, variances);
  load_channels<Real>(problem.weight, channel, 1, scales);
  load_channels<Real>(problem.bias, channel, 0, biases);
#pragma unroll
  for (int index = 0; index < N; ++index) scales[index] /= sqrt(variances[index] + static_cast<Real>(problem.epsilon));

  const int64_t step = int64_t{rows_at_once} * problem.channels, end = problem.rows * problem.channels;
#pragma unroll 1
  for (int64_t first = int64_t{first_row} * problem.channels + channel; first < end; first += kInFlight * step) {
    Pack<T, N> packs[kInFlight] = {};
#pragma unroll
    for (int row = 0; row < kInFlight; ++row) {
      if (first + row * step < end)
        packs[row] = Pack<T, N>::load(static_cast<const T*>(problem.features) + first + row * step);
    }
#pragma unroll
    for (int row = 0; row < kInFlight; ++row) {
      Real values[N];
      widen_pack(packs[row], values);
#pragma unroll
      for (int index = 0; index < N; ++index)
        values[index] = (values[index] - means[index]) * scales[index] + biases[index];
      if (first + row * step < end) store_narrowed(static_cast<T*>(problem.output) + first + row * step, values);
    }
  }
}

}  // namespace

void normalize_cuda(const Problem& problem, Call& call) {
  if (!call.start("rows") || problem.rows == 0) return;
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    const bool is_whole = problem.channels % kPerVector<T> == 0;
    const int threads_per_row = is_whole ? problem.channels / kPerVector<T> : problem.channels;
    const int64_t rows_at_once = lesser<int64_t>(ceil_div(problem.rows, kInFlight),
                                                 ceil_div(kThreadsPerSm * call.gpu().multiprocessors, threads_per_row));
    launch(call, is_whole ? normalize_kernel<T, kPerVector<T>> : normalize_kernel<T, 1>,
           grid_for(rows_at_once * threads_per_row, kThreads), problem, rows_at_once);
  });
}

}  // namespace fatops::detail::normalization
