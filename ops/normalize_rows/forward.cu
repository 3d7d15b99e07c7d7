// The forward pass, with known statistics or with those of the batch. slabs.cuh describes its two phases.
#include "normalize_rows/slabs.cuh"

namespace fatops::detail::normalization {
namespace {

// The mean and the sum of squared distances from it, given the sums of the distances from `shift` and of their squares.
template <typename Real>
__device__ __forceinline__ Partial<Real> moments_from(Real shift, Real rows, Real sum, Real squares) {
  const Real mean = sum * (1 / greater<Real>(rows, 1)), rest = squares - sum * mean;
  return {shift + mean, rest < 0 ? 0 : rest};
}

// Joins means (`first`) and the sums of squared distances from them (`second`). It sums distances from the first mean,
// so unlike sums of squares it loses nothing when the mean is far larger than the deviation.
template <typename Real>
struct MergeMoments {
  Real shift, rows = 0, sum = 0, squares = 0;

  __device__ __forceinline__ explicit MergeMoments(const Partial<Real>& first) : shift(first.first) {}

  __device__ __forceinline__ void add(const Partial<Real>& part, Real its_rows) {
    const Real distance = part.first - shift;
    rows += its_rows;
    sum += its_rows * distance;
    squares += part.second + its_rows * distance * distance;
  }

  __device__ __forceinline__ Partial<Real> total() const { return moments_from(shift, rows, sum, squares); }
};

template <typename T, int N, typename Reduction>
__device__ __forceinline__ auto moments_of_slab(const Forward& problem, const Slabs& slabs, const ThreadRows<N>& rows,
                                                Reduction& reduction) {
  using Real = Accumulator<T>;
  Cursor<T, N, false> features(problem.features, problem.channels, rows);
  const auto load = [&](Pack<T, N>& pack) { pack = features.load(); };
  Lookahead<2 * tuning::kForwardRowsInFlight, Pack<T, N>> ahead(rows.count, load);
  Real shift[N], sums[N] = {}, squares[N] = {};
  widen_pack(ahead.front(), shift);
  ahead.for_each(load, [&](const Pack<T, N>& pack) {
    Real values[N];
    widen_pack(pack, values);
#pragma unroll
    for (int index = 0; index < N; ++index) {
      const Real distance = values[index] - shift[index];
      sums[index] += distance;
      squares[index] += distance * distance;
    }
  });
#pragma unroll
  for (int index = 0; index < N; ++index) {
    const Partial<Real> own = moments_from(shift[index], static_cast<Real>(rows.count), sums[index], squares[index]);
    sums[index] = own.first;
    squares[index] = own.second;
  }
  return reduction.of_threads(problem, slabs, sums, squares);
}

template <typename T, int N>
__device__ __forceinline__ void normalize(const Forward& problem, const Affine<Accumulator<T>> (&affines)[N],
                                          const Pack<T, N>& features, const Pack<T, N>& residual,
                                          Accumulator<T> (&values)[N]) {
  widen_pack(features, values);
#pragma unroll
  for (int index = 0; index < N; ++index)
    values[index] = fma(values[index] - affines[index].mean, affines[index].scale, affines[index].bias);
  round_to<T>(values);
  if (problem.residual != nullptr) {
    Accumulator<T> residuals[N];
    widen_pack(residual, residuals);
#pragma unroll
    for (int index = 0; index < N; ++index) values[index] += residuals[index];
    round_to<T>(values);
  }
  through_activation<T>(problem, values, values);
}

template <typename T, int N>
__global__ void __launch_bounds__(tuning::kThreads, 1) normalize_kernel(const Forward problem, const Slabs slabs) {
  using Real = Accumulator<T>;
  struct Loaded {
    Pack<T, N> features, residual;
  };
  __shared__ TileReduction<Real, N, MergeMoments<Real>> reduction;
  __shared__ Affine<Real> tile[tuning::kMaxTile];
  const ThreadRows<N> rows(problem, slabs);
  const int channel = slabs.first_channel() + block_thread();
  const bool owns_channel = slabs.owns_channel(problem), follows_first_phase = problem.from_batch && !slabs.reduces;
  begin_launch(follows_first_phase);
  Partial<Real> total{};
  if (slabs.reduces) total = moments_of_slab<T, N>(problem, slabs, rows, reduction);
  if (!slabs.writes) return;

  Cursor<T, N, true> features(problem.features, problem.channels, rows),
      residual(problem.residual, problem.channels, rows), output(problem.output, problem.channels, rows);
  const auto load = [&](Loaded& loaded) {
    loaded.features = features.load();
    if (residual) loaded.residual = residual.load();
  };
  Lookahead<tuning::kForwardRowsInFlight, Loaded> ahead(output ? rows.count : 0, load);
  const LayerChannel<Real> layer =
      owns_channel ? layer_channel<Real>(problem, channel, slabs.slab() == 0) : LayerChannel<Real>{};
  if (follows_first_phase) {
    pdl_wait();
    total = reduction.of_slabs(problem, slabs);
  }
  const Moments<Real> moments =
      problem.from_batch ? Moments<Real>{total.first, total.second / greater(static_cast<Real>(problem.rows), Real{1})}
                         : layer.moments;
  if (owns_channel) tile[block_thread()] = affine_of(problem, moments, layer.learned);
  __syncthreads();
  if (owns_channel && slabs.slab() == 0) record_statistics(problem, channel, moments, layer);
  if (problem.batches != nullptr && global_thread() == tuning::kThreads - 1) ++*problem.batches;
  if (!output || rows.count == 0) return;

  Affine<Real> affines[N];
#pragma unroll
  for (int index = 0; index < N; ++index) affines[index] = tile[rows.column + index];
  ahead.for_each(load, [&](const Loaded& loaded) {
    Real values[N];
    normalize<T>(problem, affines, loaded.features, loaded.residual, values);
    output.store(values);
  });
}

}  // namespace

void forward_cuda(const Forward& problem, Call& call) {
  launch_phases(problem, call, problem.from_batch, problem.output != nullptr, [](auto type, auto width) {
    return normalize_kernel<typename decltype(type)::Type, decltype(width)::value>;
  });
}

}  // namespace fatops::detail::normalization
