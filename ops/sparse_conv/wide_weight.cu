// The pieces of a wide weight's gradient on the tensor cores of sm_80 and later. The depth is the pairs.
#include "sparse_conv/pieces.cuh"
#include "sparse_conv/tensor_products.cuh"

namespace fatops::detail::convolution {

template <int Columns>
struct WeightTile {
  static constexpr int kRows = lesser(Columns, 128);
  static constexpr int kBlocksPerSm = Columns <= 64 ? 3 : Columns == 128 ? 2 : 1;
  using Pairs = int2[Columns <= 128 ? 1024 : 2048];
};

// Starts to copy one pair's row of `matrix` into the panels of a stage from `first_index` on.
template <typename Product, int Width>
__device__ __forceinline__ void copy_row(char* stage, int depth, int first_index, const void* matrix, int row,
                                         int first_channel, int channels) {
  using T = typename Product::T;
  const auto own = static_cast<int>(threadIdx.x % kLineChunks * kPerVector<T>);
  const T* from = row_at(static_cast<const T*>(matrix) + first_channel + own, row, channels * int{sizeof(T)});
#pragma unroll
  for (int panel = 0; panel < Width; panel += Product::kDepth) {
    ptx::copy_async_or_clear(stage + Product::element_at(depth, first_index + panel + own), from + panel,
                             row >= 0 && first_channel + panel + own < channels);
  }
}

template <typename Arithmetic, int Columns>
__global__ void __launch_bounds__(kTensorThreads, WeightTile<Columns>::kBlocksPerSm)
    wide_weight_kernel(const WeightProblem problem, const Ring ring, const PieceSums sums) {
  if constexpr (kInThisImage<Columns>) {
    using Tile = WeightTile<Columns>;
    using Product = TensorCoreProduct<Arithmetic, Tile::kRows, Columns, true>;
    constexpr int kBatch = sizeof(typename Tile::Pairs) / sizeof(int2);
    auto& pairs = ring.other<typename Tile::Pairs>();
    const Piece piece(problem, sums, Tile::kRows, Columns);
    if (piece.length == 0) return pdl_wait();
    auto* partials = static_cast<float*>(sums.partials);

    Product product;
#pragma unroll 1
    for (int first = 0; first < piece.length; first += kBatch) {
      piece.load_pairs<kTensorThreads>(problem, first, pairs);
      const int2* next = pairs;
      ring.run(product, ceil_div(min(piece.length - first, kBatch), Product::kDepth), [&](char* stage) {
#pragma unroll
        for (int line = 0; line < Product::kDepth; line += kLinesAtOnce) {
          const int depth = line + static_cast<int>(threadIdx.x / kLineChunks);
          const int2 pair = next[depth];
          copy_row<Product, Tile::kRows>(stage, depth, 0, problem.features, pair.x, piece.first_row,
                                         problem.in_channels);
          copy_row<Product, Columns>(stage, depth, Tile::kRows, problem.grad, pair.y, piece.first_column,
                                     problem.out_channels);
        }
        next += Product::kDepth;
        return true;
      });
    }
#pragma unroll
    for (int eight = 0; eight < 2 * Product::kDown; ++eight) {
      const int row = piece.first_row + Product::first_row() + 8 * eight + warp_lane() / 4;
      const int column = piece.first_column + Product::first_column() + warp_lane() % 4 * 2;
      if (row >= problem.in_channels) continue;
      float* to = partials + (int64_t{piece.index} * problem.in_channels + row) * problem.out_channels + column;
#pragma unroll
      for (int block = 0; block < Product::kAcross; ++block) {
        const float* pair = product.sums + (eight / 2 * Product::kAcross + block) * 4 + eight % 2 * 2;
        if (column + 8 * block < problem.out_channels)
          reinterpret_cast<float2*>(to)[ptrdiff_t{4} * block] = make_float2(pair[0], pair[1]);
      }
    }
    pdl_wait();
  }
}

namespace {

template <typename Arithmetic, int Columns>
WeightTiles tiles_of() {
  using Tile = WeightTile<Columns>;
  const auto run = [](const WeightProblem& problem, const PieceSums& sums, int64_t blocks, const Call& call) {
    constexpr int kPairBytes = sizeof(typename Tile::Pairs);
    const Ring ring((Tile::kRows + Columns) * kLineBytes, kPairBytes, Tile::kBlocksPerSm, call.gpu());
    launch(call, wide_weight_kernel<Arithmetic, Columns>,
           Grid{blocks, kTensorThreads, ring.shared_bytes(kPairBytes)}.with_pdl(), problem, ring, sums);
  };
  return {Tile::kRows, Columns, Tile::kBlocksPerSm, run};
}

}  // namespace

WeightTiles wide_weight_tiles(const WeightProblem& problem, const Call& call) {
  WeightTiles tiles;
  with_arithmetic(problem.dtype, call, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    using T = Element<Arithmetic>;
    const int narrower = lesser(problem.in_channels, problem.out_channels);
    if (problem.in_channels % kPerVector<T> != 0 || problem.out_channels % kPerVector<T> != 0 || narrower <= 32) return;
    tiles = narrower <= 64 ? tiles_of<Arithmetic, 64>() : tiles_of<Arithmetic, 128>();
    if constexpr (sizeof(T) == 2) {
      if (narrower > 64 && problem.out_channels % 256 == 0 && has_warpgroups(call.gpu()))
        tiles = tiles_of<Arithmetic, 256>();
    }
  });
  return tiles;
}

}  // namespace fatops::detail::convolution
