// The weight's gradient has few results and long sums. The pair lists are cut into pieces of like length, a block
// sums one tile of one piece, and a second kernel adds the pieces of each offset in order.
#include "sparse_conv/weight_gradient.cuh"

#include "sparse_conv/pieces.cuh"
#include "sparse_conv/products.cuh"

namespace fatops::detail::convolution {
namespace {

constexpr int kPiecesPerSm = 5;
constexpr int kSumThreads = 256;

// Only the GPU knows the lists' lengths, so it cuts them. `starts` [volume + 1] gets each offset's first piece, and
// then the number of pieces, which is at most `pieces`. One warp.
__global__ void cut_kernel(const WeightProblem problem, int pieces, int* starts) {
  pdl_launch_dependents();
  int64_t total = 0;
  for (int offset = warp_lane(); offset < problem.volume; offset += kWarpSize) total += problem.count(offset);
  const int64_t even = ceil_div<int64_t>(sum_over_lanes(total), pieces - problem.volume);
  const auto length =
      static_cast<int>(round_up<int64_t>(greater<int64_t>(lesser<int64_t>(even, problem.capacity), 1), Piece::kTurn));
  int before = 0;
  for (int first = 0; first <= problem.volume; first += kWarpSize) {
    const int offset = first + warp_lane();
    const int own = offset < problem.volume ? ceil_div(problem.count(offset), length) : 0;
    int through = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int lower = __shfl_up_sync(kWholeWarp, through, distance);
      if (warp_lane() >= distance) through += lower;
    }
    if (offset <= problem.volume) starts[offset] = before + through - own;
    before += __shfl_sync(kWholeWarp, through, kWarpSize - 1);
  }
}

template <typename T, int Columns>
__global__ void __launch_bounds__(kThreads) piece_kernel(const WeightProblem problem, const PieceSums sums) {
  constexpr int kBatch = 1024;
  using Product = Pipeline<T, Columns, true>;
  __shared__ typename Product::Stages stages;
  __shared__ int2 pairs[kBatch];
  const Piece piece(problem, sums, kTileRows, Columns);
  if (piece.length == 0) return;
  auto* partials = static_cast<Accumulator<T>*>(sums.partials);
  const int first_row = piece.first_row, first_column = piece.first_column;

  Product product;
#pragma unroll 1
  for (int first = 0; first < piece.length; first += kBatch) {
    piece.load_pairs<kThreads>(problem, first, pairs);
    const int2* next = pairs;
    product.run(stages, ceil_div(min(piece.length - first, kBatch), kTileDepth<T>), [&](auto& stage) {
      stage.left.fill(static_cast<const T*>(problem.features), problem.in_channels, first_row,
                      [&](int row) { return next[row].x; });
      stage.right.fill(static_cast<const T*>(problem.grad), problem.out_channels, first_column,
                       [&](int row) { return next[row].y; });
      next += kTileDepth<T>;
    });
  }
  product.finish(stages, [&](int row, int column, const auto& values) {
    if (first_row + row >= problem.in_channels) return;
    store_run(partials + (int64_t{piece.index} * problem.in_channels + first_row + row) * problem.out_channels,
              problem.out_channels, first_column + column, values);
  });
}

// Sums rows of `from` [rows, width] into `to` [groups, width]. Group g has the rows from `starts[g]` to `starts[g + 1]`
// or, with no `starts`, an even share. A block takes `columns` of a group; its other threads take every so-manyth row.
template <typename Real>
__global__ void __launch_bounds__(kSumThreads) sum_rows_kernel(const AnyFloats from, int rows, int width, int columns,
                                                               const int* starts, int groups, const AnyFloats to) {
  constexpr int kInFlight = 8;
  __shared__ Real sums[kSumThreads];
  pdl_wait();
  const unsigned across = ceil_div(width, columns);
  const unsigned group = blockIdx.x / across;
  const int column = static_cast<int>(blockIdx.x % across) * columns + block_thread() % columns;
  const int64_t share = ceil_div(rows, groups);
  const int64_t begin = starts != nullptr ? starts[group] : group * share;
  const int64_t end = starts != nullptr ? starts[group + 1] : lesser<int64_t>(begin + share, rows);
  Real sum = 0;
  with_elements(from, [&](const auto* elements) {
    const int step = kSumThreads / columns;
    for (int64_t first = begin + block_thread() / columns; first < end && column < width; first += kInFlight * step) {
      Real values[kInFlight];
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        const int64_t row = first + index * step;
        values[index] = row < end ? static_cast<Real>(widen(elements[row * width + column])) : 0;
      }
#pragma unroll
      for (const Real value : values) sum += value;
    }
  });
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (block_thread() >= columns || column >= width) return;
  for (int other = block_thread() + columns; other < kSumThreads; other += columns) sum += sums[other];
  to.store(int64_t{group} * width + column, sum);
}

void sum_rows(const Call& call, PdlChain& chain, AnyFloats from, int rows, int width, const int* starts, int groups,
              AnyFloats to) {
  const int columns = width >= 16384  ? kSumThreads
                      : width >= 4096 ? 4 * kWarpSize
                                      : kWarpSize;  // Wide layers have few pieces.
  with_accumulator_type(from.dtype, [&](auto type) {
    launch(call, sum_rows_kernel<typename decltype(type)::Type>,
           chain.next({int64_t{groups} * ceil_div(width, columns), kSumThreads}), from, rows, width, columns, starts,
           groups, to);
  });
}

WeightTiles general_weight_tiles(const WeightProblem& problem) {
  WeightTiles tiles;
  with_tile(problem.dtype, problem.out_channels, [&](auto type, auto columns) {
    const auto run = [](const WeightProblem& weight, const PieceSums& sums, int64_t blocks, const Call& call) {
      launch(call, piece_kernel<typename decltype(type)::Type, decltype(columns)::value>, {blocks, kThreads}, weight,
             sums);
    };
    tiles = {kTileRows, columns, kPiecesPerSm, run};
  });
  return tiles;
}

}  // namespace

WeightGradient::WeightGradient(const WeightProblem& problem, Call& call) : problem_(problem) {
  const int64_t real_bytes = size_of(accumulator_dtype(problem.dtype));
  if (problem.grad_bias) {
    row_groups_ = lesser(greater(problem.grad_rows / 256, 1), 4 * call.gpu().multiprocessors);
    bias_partials_ = call.scratch_bytes(int64_t{row_groups_} * problem.out_channels, real_bytes);
  }
  if (!problem.grad_weight) return;
  tiles_ = wide_weight_tiles(problem, call);
  if (tiles_.rows == 0) tiles_ = narrow_weight_tiles(problem, call);
  if (tiles_.rows == 0) tiles_ = general_weight_tiles(problem);
  const int64_t resident =
      int64_t{tiles_.blocks_per_multiprocessor} * call.gpu().multiprocessors / tiles_.count(problem);
  const int64_t worthwhile = int64_t{problem.capacity} * problem.volume / 1024;
  pieces_ = problem.volume +
            static_cast<int>(greater<int64_t>(lesser(greater(resident - problem.volume, resident / 2), worthwhile), 1));
  partials_ = call.scratch_bytes(int64_t{pieces_} * problem.in_channels * problem.out_channels, real_bytes);
  piece_starts_ = call.scratch<int>(problem.volume + 1);
}

void WeightGradient::cut(const Call& call, PdlChain& chain) const {
  if (problem_.grad_weight) launch(call, cut_kernel, chain.next({1, kWarpSize}), problem_, pieces_, piece_starts_);
}

void WeightGradient::run(const Call& call, PdlChain& chain, bool follows_gather) const {
  const DType sum_dtype = accumulator_dtype(problem_.dtype);
  if (problem_.grad_weight) {
    tiles_.run(problem_, {pieces_, piece_starts_, partials_, follows_gather}, pieces_ * tiles_.count(problem_), call);
    sum_rows(call, chain, {partials_, sum_dtype}, pieces_, problem_.in_channels * problem_.out_channels, piece_starts_,
             problem_.volume, problem_.grad_weight);
  }
  if (!problem_.grad_bias) return;
  const AnyFloats partials{bias_partials_, sum_dtype};
  sum_rows(call, chain, {const_cast<void*>(problem_.grad), problem_.dtype}, problem_.grad_rows, problem_.out_channels,
           nullptr, row_groups_, partials);
  sum_rows(call, chain, partials, row_groups_, problem_.out_channels, nullptr, 1, problem_.grad_bias);
}

}  // namespace fatops::detail::convolution
