// The weight's gradient has few results and long sums, so it always uses split-K. The pair lists are cut into slices of
// like length, a block sums one tile over one slice, and a second kernel adds the slices of each offset in order.
#include <cmath>

#include "sparse_conv/pair_slices.cuh"
#include "sparse_conv/portable_gemm.cuh"

namespace fatops::detail::convolution {
namespace {

constexpr int kSumThreads = 256;
// Sums wait for memory, so they should fill a multiprocessor: 2048 threads where it has that many.
constexpr int kSumBlocksPerSm = FATOPS_ARCH <= 70 || (FATOPS_ARCH % 10 == 0 && FATOPS_ARCH <= 100) ? 8 : 4;

template <typename T, int N>
__global__ void __launch_bounds__(kPortableThreads)
    portable_weight_kernel(const WeightProblem problem, const PairSlices slices) {
  constexpr int kBatch = 1024;
  using Gemm = PortableGemm<T, N, true>;
  __shared__ typename Gemm::Stages stages;
  __shared__ int2 pairs[kBatch];
  const WeightTile tile(problem, slices, kPortableTileM, N);
  if (tile.slice.length() == 0) return;
  const Matrix features = dense_matrix<T>(problem.features, problem.in_channels);
  const Matrix grad = dense_matrix<T>(problem.grad, problem.out_channels);

  Gemm gemm;
#pragma unroll 1
  for (int first = 0; first < tile.slice.length(); first += kBatch) {
    tile.slice.load_pairs<kPortableThreads>(problem, first, pairs);
    const int2* next = pairs;
    gemm.mainloop(stages, ceil_div(min(tile.slice.length() - first, kBatch), kTileK<T>), [&](auto& stage) {
      stage.a.load(features, problem.in_channels, tile.first_row, [&](int k) { return next[k].x; });
      stage.b.load(grad, problem.out_channels, tile.first_column, [&](int k) { return next[k].y; });
      next += kTileK<T>;
    });
  }
  gemm.for_each_quad(stages, [&](int quad, const auto& values) {
    const int row = tile.first_row + Gemm::row_of(quad);
    if (row >= problem.in_channels) return;
    store_quad(tile.partials<Accumulator<T>>(problem, slices, row), problem.out_channels,
               tile.first_column + Gemm::column_of(quad), problem.out_channels % kQuad == 0, values);
  });
}

// Sums rows of `from` [rows, width] into `to` [groups, width]. Group g has the rows from `starts[g]` to `starts[g + 1]`
// or, with no `starts`, an even share.
struct RowSums {
  AnyFloats from;
  int rows;
  int width;
  const int* starts;
  int groups;
  AnyFloats to;
};

// The share of `sum_rows_kernel`'s thread again, for fp32 slices from tensor cores: those that are not finite are taken
// in plain arithmetic. See non_finite.cuh.
__device__ __forceinline__ float redo_slices(const WeightProblem& problem, const RowSums& sums, int offset, int element,
                                             int first, int step) {
  const int start = sums.starts[offset], count = sums.starts[offset + 1] - start;
  const float* features = static_cast<const float*>(problem.features) + element / problem.out_channels;
  const float* grad = static_cast<const float*>(problem.grad) + element % problem.out_channels;
  float sum = 0;
  FATOPS_KEEP_LOOP
  for (int index = first; index < count && !std::isnan(sum); index += step) {
    const float partial = static_cast<const float*>(sums.from.data)[int64_t{start + index} * sums.width + element];
    if (std::isfinite(partial)) {
      sum += partial;
      continue;
    }
    const PairSlice slice(problem, offset, index, count);
    FATOPS_KEEP_LOOP
    for (int position = 0; position < slice.length() && !std::isnan(sum); ++position) {
      const int2 pair = slice.pair_at(problem, position);
      if (PairSlice::is_inside(problem, pair))
        sum += features[int64_t{pair.x} * problem.in_channels] * grad[int64_t{pair.y} * problem.out_channels];
    }
  }
  return sum;
}

// A block takes `columns` of a group, and shares the group's rows among its threads for each column.
template <typename Real>
__global__ void __launch_bounds__(kSumThreads, kSumBlocksPerSm)
    sum_rows_kernel(const RowSums sums, int columns, const WeightProblem problem, bool redoes_non_finite) {
  constexpr int kInFlight = 8;
  __shared__ Real of_thread[kSumThreads];
  pdl_wait();
  const unsigned blocks_per_group = ceil_div(sums.width, columns);
  const auto group = static_cast<int>(blockIdx.x / blocks_per_group);
  const int column = static_cast<int>(blockIdx.x % blocks_per_group) * columns + block_thread() % columns;
  const int64_t share = ceil_div(sums.rows, sums.groups);
  const int64_t begin = sums.starts != nullptr ? sums.starts[group] : group * share;
  const int64_t end = sums.starts != nullptr ? sums.starts[group + 1] : lesser<int64_t>(begin + share, sums.rows);
  const int own = block_thread() / columns, step = kSumThreads / columns;
  Real sum = 0;
  with_elements(sums.from, [&](const auto* elements) {
    for (int64_t first = begin + own; first < end && column < sums.width; first += kInFlight * step) {
      Real values[kInFlight];
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        const int64_t row = first + index * step;
        values[index] = row < end ? static_cast<Real>(widen(elements[row * sums.width + column])) : 0;
      }
#pragma unroll
      for (const Real value : values) sum += value;
    }
  });
  if constexpr (std::is_same_v<Real, float> && FATOPS_ARCH >= kTensorArch) {
    if (redoes_non_finite && !std::isfinite(sum)) sum = redo_slices(problem, sums, group, column, own, step);
  }
  of_thread[threadIdx.x] = sum;
  __syncthreads();
  if (block_thread() >= columns || column >= sums.width) return;
  for (int other = block_thread() + columns; other < kSumThreads; other += columns) sum += of_thread[other];
  sums.to.store(int64_t{group} * sums.width + column, sum);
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
  partials_ = call.scratch_bytes(int64_t{plan.slices} * problem.in_channels * problem.out_channels, real_bytes);
  starts_ = call.scratch<int>(problem.volume + 1);
}

void WeightGradient::run(const Call& call, PdlChain& chain, bool follows_tensor_gather) const {
  const DType sum_dtype = accumulator_dtype(problem_.dtype);
  const auto sum_rows = [&](const RowSums& sums, bool redoes_non_finite) {
    const int columns = tuning::reduction_columns(sums.width);
    with_accumulator_type(sum_dtype, [&](auto type) {
      launch(call, sum_rows_kernel<typename decltype(type)::Type>,
             chain.next({int64_t{sums.groups} * ceil_div(sums.width, columns), kSumThreads}), sums, columns, problem_,
             redoes_non_finite);
    });
  };
  if (problem_.grad_weight) {
    const auto launch_slices = plan_.kernel == WeightKernel::wide     ? launch_wide_weight
                               : plan_.kernel == WeightKernel::narrow ? launch_narrow_weight
                                                                      : launch_portable_weight;
    launch_slices(problem_, plan_, {plan_.slices, starts_, partials_, follows_tensor_gather}, call);
    // A missing pair is zeros in both operands, so only the rounding of fp32 operands can spoil an infinity.
    sum_rows({{partials_, sum_dtype},
              plan_.slices,
              problem_.in_channels * problem_.out_channels,
              starts_,
              problem_.volume,
              problem_.grad_weight},
             plan_.math == Math::tf32 || plan_.math == Math::split_tf32);
  }
  if (!problem_.grad_bias) return;
  const AnyFloats grad{const_cast<void*>(problem_.grad), problem_.dtype}, partials{bias_partials_, sum_dtype};
  sum_rows({grad, problem_.grad_rows, problem_.out_channels, nullptr, plan_.bias_groups, partials}, false);
  sum_rows({partials, plan_.bias_groups, problem_.out_channels, nullptr, 1, problem_.grad_bias}, false);
}

}  // namespace fatops::detail::convolution
