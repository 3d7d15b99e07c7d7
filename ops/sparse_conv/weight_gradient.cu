// The weight's gradient has few results and long sums, so it always uses split-K. The pair lists are cut into slices of
// like length, a block sums one tile over one slice, and a second kernel adds the slices of each offset in order.
#include <cmath>

#include "sparse_conv/pair_slices.cuh"
#include "sparse_conv/portable_gemm.cuh"

namespace fatops::detail::convolution {
namespace {

constexpr int kSumThreads = 256;
constexpr int kRowsInFlight = 8;

template <typename T, int N>
__global__ void __launch_bounds__(kPortableThreads)
    portable_weight_kernel(const WeightProblem problem, const PairSlices slices) {
  constexpr int kBatch = 1024;
  using Gemm = PortableGemm<T, N, true>;
  __shared__ typename Gemm::Stages stages;
  __shared__ int2 pairs[kBatch];
  __shared__ WeightTile tile;
  tile.find(problem, slices, kPortableTileM, N);
  if (tile.is_idle) return;
  const Matrix features = dense_matrix<T>(problem.features, problem.in_channels);
  const Matrix grad = dense_matrix<T>(problem.grad, problem.out_channels);
  const int first_row = tile.first_row, first_column = tile.first_column;

  Gemm gemm;
#pragma unroll 1
  for (int first = 0; first < tile.slice.length(); first += kBatch) {
    __syncthreads();
#pragma unroll
    for (int position = block_thread(); position < kBatch; position += kPortableThreads)
      pairs[position] = PairSlice::checked(problem, tile.slice.pair_at(problem, first + position));
    __syncthreads();
    const int2* next = pairs;
    gemm.mainloop(stages, ceil_div(min(tile.slice.length() - first, kBatch), kTileK<T>), [&](auto& stage) {
      stage.a.load(features, problem.in_channels, first_row, [&](int k) { return next[k].x; });
      stage.b.load(grad, problem.out_channels, first_column, [&](int k) { return next[k].y; });
      next += kTileK<T>;
    });
  }
  gemm.for_each_quad(stages, [&](int quad, const auto& values) {
    const int row = first_row + Gemm::row_of(quad);
    if (row >= problem.in_channels) return;
    store_quad(tile.partials<Accumulator<T>>(problem, slices, row), problem.out_channels,
               first_column + Gemm::column_of(quad), problem.out_channels % kQuad == 0, values);
  });
}

// One element's sum over every `step`-th slice again, for fp32 slices from tensor cores: those that are not finite are
// taken in plain arithmetic. See non_finite.cuh.
__device__ __forceinline__ float redo_slices(const WeightProblem& problem, const PairSlices& slices, int offset,
                                             int element, int first, int step) {
  const int start = slices.starts[offset], count = slices.starts[offset + 1] - start;
  const float* features = static_cast<const float*>(problem.features) + element / problem.out_channels;
  const float* grad = static_cast<const float*>(problem.grad) + element % problem.out_channels;
  float sum = 0;
  FATOPS_KEEP_LOOP
  for (int index = first; index < count && !std::isnan(sum); index += step) {
    const float partial =
        static_cast<const float*>(slices.partials)[(start + index) * slot_elements(problem) + element];
    if (std::isfinite(partial)) {
      sum += partial;
      continue;
    }
    const PairSlice slice(problem, offset, index / slices.rounds, count / slices.rounds, index % slices.rounds,
                          slices.rounds);
    FATOPS_KEEP_LOOP
    for (int position = 0; position < slice.length() && !std::isnan(sum); ++position) {
      const int2 pair = PairSlice::checked(problem, slice.pair_at(problem, position));
      if (pair.x >= 0)
        sum += features[int64_t{pair.x} * problem.in_channels] * grad[int64_t{pair.y} * problem.out_channels];
    }
  }
  return sum;
}

// A block takes `vectors` of one offset's gradient, and its threads for each of them take that offset's slices in turn.
template <typename Real>
__global__ void __launch_bounds__(kSumThreads, 4)
    sum_slices_kernel(const WeightProblem problem, const PairSlices slices, int vectors, bool redoes_non_finite,
                      bool releases_early) {
  constexpr int kN = kPerVector<Real>;
  using Vector = Pack<Real, kN>;
  __shared__ Vector of_thread[kSumThreads];
  const int width = problem.in_channels * problem.out_channels;
  const unsigned blocks_per_offset = ceil_div(width, vectors * kN);
  const auto offset = static_cast<int>(blockIdx.x / blocks_per_offset);
  const int element = (static_cast<int>(blockIdx.x % blocks_per_offset) * vectors + block_thread() % vectors) * kN;
  const int own = block_thread() / vectors, step = kSumThreads / vectors;
  const int columns = lesser(width - element, kN);
  if (releases_early) pdl_launch_dependents();
  pdl_wait();
  pdl_launch_dependents();
  const int start = slices.starts[offset], count = columns > 0 ? slices.starts[offset + 1] - start : 0;
  const Real* partials = static_cast<const Real*>(slices.partials) + element;
  Real sums[kN] = {};
  const auto add = [&](const Vector& vector) {
    Real values[kN];
    widen_pack(vector, values);
#pragma unroll
    for (int index = 0; index < kN; ++index) sums[index] += values[index];
  };
#pragma unroll 1
  for (int first = own; first < count; first += kRowsInFlight * step) {
    Vector loaded[kRowsInFlight] = {};
#pragma unroll
    for (int index = 0; index < kRowsInFlight; ++index) {
      const int slice = first + index * step;
      if (slice < count) loaded[index] = Vector::load(partials + (start + slice) * slot_elements(problem));
    }
#pragma unroll
    for (const Vector& vector : loaded) add(vector);
  }
  store_narrowed(reinterpret_cast<Real*>(of_thread + threadIdx.x), sums);
  if constexpr (std::is_same_v<Real, float> && FATOPS_ARCH >= kTensorArch) {
    if (redoes_non_finite && !std::isfinite(sums[0] + sums[1] + (sums[2] + sums[3]))) {
      auto* stored = reinterpret_cast<float*>(of_thread + threadIdx.x);
      FATOPS_KEEP_LOOP
      for (int index = 0; index < columns; ++index) {
        if (!std::isfinite(stored[index]))
          stored[index] = redo_slices(problem, slices, offset, element + index, own, step);
      }
    }
  }
  __syncthreads();
  if (own > 0 || columns <= 0) return;
  widen_pack(of_thread[threadIdx.x], sums);
  for (int other = 1; other < lesser(step, count); ++other) add(of_thread[block_thread() + other * vectors]);
  const int64_t at = int64_t{offset} * width + element;
  with_elements(problem.grad_weight, [&](auto* elements) {
    using T = std::remove_pointer_t<decltype(elements)>;
    if constexpr (std::is_same_v<Accumulator<T>, Real>) {
      if (width % kN == 0) return store_narrowed(elements + at, sums);
    }
#pragma unroll
    for (int index = 0; index < kN; ++index) {
      if (index < columns) elements[at + index] = narrow<T>(sums[index]);
    }
  });
}

// For the bias. Sums the rows of `from` [rows, width] in `groups` even ranges, into `to` [groups, width]. A block takes
// a warp's width of one group.
template <typename Real>
__global__ void __launch_bounds__(kSumThreads)
    sum_rows_kernel(const AnyFloats from, int rows, int width, int groups, const AnyFloats to) {
  constexpr int kWarps = kSumThreads / kWarpSize;
  __shared__ Real of_warp[kWarps][kWarpSize];
  pdl_wait();
  const unsigned blocks_per_group = ceil_div(width, kWarpSize);
  const auto group = static_cast<int>(blockIdx.x / blocks_per_group);
  const int column = static_cast<int>(blockIdx.x % blocks_per_group) * kWarpSize + warp_lane();
  const int64_t per_group = ceil_div(rows, groups), end = lesser<int64_t>((group + 1) * per_group, rows);
  Real sum = 0;
  with_elements(from, [&](const auto* elements) {
    for (int64_t first = group * per_group + block_warp(); first < end && column < width;
         first += int64_t{kRowsInFlight} * kWarps) {
      Real values[kRowsInFlight];
#pragma unroll
      for (int index = 0; index < kRowsInFlight; ++index) {
        const int64_t row = first + int64_t{index} * kWarps;
        values[index] = row < end ? static_cast<Real>(widen(elements[row * width + column])) : 0;
      }
#pragma unroll
      for (const Real value : values) sum += value;
    }
  });
  of_warp[block_warp()][warp_lane()] = sum;
  __syncthreads();
  if (block_warp() > 0 || column >= width) return;
  for (int other = 1; other < kWarps; ++other) sum += of_warp[other][warp_lane()];
  to.store(int64_t{group} * width + column, sum);
}

void launch_portable_weight(const WeightProblem& problem, const WeightPlan& plan, const PairSlices& slices,
                            const Call& call) {
  with_portable_tile(problem.dtype, plan.tile_n, [&](auto type, auto tile_n) {
    launch(call, portable_weight_kernel<typename decltype(type)::Type, tile_n>, {plan.blocks, kPortableThreads},
           problem, slices);
  });
}

}  // namespace

WeightGradient::WeightGradient(const WeightProblem& problem, const WeightPlan& plan, Call& call)
    : problem_(problem), plan_(plan) {
  const int64_t real_bytes = size_of(accumulator_dtype(problem.dtype));
  if (problem.grad_bias)
    bias_partials_ = call.scratch_bytes(int64_t{plan.bias_groups} * problem.out_channels, real_bytes);
  if (!problem.grad_weight) return;
  partials_ = call.scratch_bytes(int64_t{plan.slices} * plan.rounds * slot_elements(problem), real_bytes);
  starts_ = call.scratch<int>(problem.volume + 1);
}

void WeightGradient::run(const Call& call, PdlChain& chain, Overlap overlap) const {
  const DType sum_dtype = accumulator_dtype(problem_.dtype);
  with_accumulator_type(sum_dtype, [&](auto type) {
    using Real = typename decltype(type)::Type;
    if (problem_.grad_weight) {
      const auto launch_slices = plan_.kernel == WeightKernel::wide     ? launch_wide_weight
                                 : plan_.kernel == WeightKernel::narrow ? launch_narrow_weight
                                                                        : launch_portable_weight;
      PairSlices slices{plan_.slices, plan_.rounds, 0, starts_, partials_, overlap == Overlap::with_previous};
      for (; slices.first_round < plan_.launches; ++slices.first_round) {
        launch_slices(problem_, plan_, slices, call);
        slices.starts_early = false;
      }
      const int vectors = kSumThreads / plan_.sum_threads;
      const int64_t blocks = problem_.volume * ceil_div(slot_elements(problem_), vectors * kPerVector<Real>);
      // A missing pair is zeros in both operands, so only the rounding of fp32 operands can spoil an infinity.
      launch(call, sum_slices_kernel<Real>, chain.next({blocks, kSumThreads}).with_pdl(), problem_, slices, vectors,
             plan_.math == Math::tf32 || plan_.math == Math::split_tf32, overlap == Overlap::with_next);
    }
    if (!problem_.grad_bias) return;
    const auto sum_rows = [&](const AnyFloats& from, int rows, int groups, const AnyFloats& to) {
      const Grid grid{int64_t{groups} * ceil_div(problem_.out_channels, kWarpSize), kSumThreads};
      launch(call, sum_rows_kernel<Real>, chain.next(grid), from, rows, problem_.out_channels, groups, to);
    };
    const AnyFloats partials{bias_partials_, sum_dtype};
    sum_rows({const_cast<void*>(problem_.grad), problem_.dtype}, problem_.grad_rows, plan_.bias_groups, partials);
    sum_rows(partials, plan_.bias_groups, 1, problem_.grad_bias);
  });
}

}  // namespace fatops::detail::convolution
