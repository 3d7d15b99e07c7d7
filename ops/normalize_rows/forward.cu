// The forward pass, with known statistics or with those of the batch. slabs.cuh describes its two phases.
#include "normalize_rows/slabs.cuh"

namespace fatops::detail::normalization {
namespace {

// Joins two means (`first`) and the sums of squared distances from them (`second`), by Chan's formula. Unlike sums of
// squares, this loses nothing when the mean is far larger than the deviation.
struct MergeMoments {
  template <typename Real>
  __device__ __forceinline__ Partial<Real> operator()(const Partial<Real>& a, const Partial<Real>& b) const {
    const Real count = a.count + b.count, distance = b.first - a.first;
    const Real step = distance * (b.count / greater<Real>(count, 1));
    return {count, a.first + step, a.second + b.second + step * (distance * a.count)};
  }
};

template <typename T, int N, typename Reduction>
__device__ __forceinline__ auto moments_of_slab(const Forward& problem, const Slabs& slabs, const ThreadRows<N>& rows,
                                                Reduction& reduction) {
  using Real = Accumulator<T>;
  const auto load = [&](int64_t offset) { return Pack<T, N>::load(static_cast<const T*>(problem.features) + offset); };
  // A thread's few rows are summed as distances from its first one.
  Real shift[N] = {}, sums[N] = {}, squares[N] = {};
  if (rows.count() > 0) widen_pack(load(rows.first()), shift);
  rows.template for_each<2 * tuning::kForwardRowsInFlight>(false, load, [&](int64_t, const Pack<T, N>& pack) {
    Real values[N];
    widen_pack(pack, values);
#pragma unroll
    for (int index = 0; index < N; ++index) {
      const Real distance = values[index] - shift[index];
      sums[index] += distance;
      squares[index] += distance * distance;
    }
  });
  const auto count = static_cast<Real>(rows.count());
  const Real share = 1 / greater<Real>(count, 1);
#pragma unroll
  for (int index = 0; index < N; ++index) {
    const Real rest = squares[index] - sums[index] * share * sums[index];
    squares[index] = rest < 0 ? 0 : rest;
    sums[index] = shift[index] + sums[index] * share;
  }
  return reduction.of_threads(problem, slabs, count, sums, squares);
}

template <typename T, int N>
__device__ __forceinline__ void write_output(const Forward& problem, const ThreadRows<N>& rows,
                                             const Affine<Accumulator<T>>* tile) {
  using Real = Accumulator<T>;
  struct Loaded {
    Pack<T, N> features, residual;
  };
  Affine<Real> affines[N];
#pragma unroll
  for (int index = 0; index < N; ++index) affines[index] = tile[rows.column() + index];
  const auto load = [&](int64_t offset) {
    return Loaded{Pack<T, N>::load(static_cast<const T*>(problem.features) + offset),
                  load_rows<T, N>(problem.residual, offset)};
  };
  rows.template for_each<tuning::kForwardRowsInFlight>(true, load, [&](int64_t offset, const Loaded& loaded) {
    Real values[N], residuals[N];
    widen_pack(loaded.features, values);
#pragma unroll
    for (int index = 0; index < N; ++index)
      values[index] = fma(values[index] - affines[index].mean, affines[index].scale, affines[index].bias);
    round_to<T>(values);
    if (problem.residual != nullptr) {
      widen_pack(loaded.residual, residuals);
#pragma unroll
      for (int index = 0; index < N; ++index) values[index] += residuals[index];
      round_to<T>(values);
    }
    through_activation<T>(problem, values, values);
    store_narrowed(static_cast<T*>(problem.output) + offset, values);
  });
}

template <typename T, int N>
__global__ void __launch_bounds__(tuning::kThreads) normalize_kernel(const Forward problem, const Slabs slabs) {
  using Real = Accumulator<T>;
  __shared__ TileReduction<Real, MergeMoments> reduction;
  __shared__ Affine<Real> tile[kTile];
  const ThreadRows<N> rows(problem, slabs);
  const int channel = slabs.first_channel() + block_thread();
  const bool owns_channel = reduction.owns_channel(problem, slabs);
  Moments<Real> moments{};
  if (problem.from_batch) {
    if (!slabs.writes) pdl_launch_dependents();
    const Partial<Real> total =
        slabs.reduces ? moments_of_slab<T>(problem, slabs, rows, reduction) : reduction.of_slabs(problem, slabs);
    if (!slabs.writes) return;
    moments = {total.first, total.second / greater<Real>(total.count, 1)};
    if (problem.batches != nullptr && global_thread() == 0) ++*problem.batches;
  } else if (owns_channel) {
    moments = known_moments<Real>(problem, channel);
  }
  if (owns_channel) {
    tile[block_thread()] = affine_of(problem, channel, moments.mean, moments.variance);
    if (slabs.slab() == 0) record_statistics(problem, channel, moments.mean, moments.variance);
  }
  __syncthreads();
  if (problem.output != nullptr && rows.count() > 0) write_output<T>(problem, rows, tile);
}

}  // namespace

void forward_cuda(const Forward& problem, Call& call) {
  launch_phases(problem, call, problem.from_batch, problem.output != nullptr, [](auto type, auto width) {
    return normalize_kernel<typename decltype(type)::Type, decltype(width)::value>;
  });
}

}  // namespace fatops::detail::normalization
