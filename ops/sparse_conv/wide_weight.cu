// The slices of a wide weight's gradient on the tensor cores of sm_80 and later. K counts the pairs.
#include "sparse_conv/pair_slices.cuh"
#include "sparse_conv/tensor_gemm.cuh"

namespace fatops::detail::convolution {

// Starts to copy `Width` channels of one pair's row of `matrix` into line `k` of the panels from `first_mn` on.
template <typename Mma, int Width>
__device__ __forceinline__ void copy_row(char* stage, int k, int first_mn, const void* matrix, int row,
                                         int first_channel, int channels) {
  using T = typename Mma::T;
  const auto own = static_cast<int>(threadIdx.x % kLineChunks * kPerVector<T>);
  const T* from = row_at(static_cast<const T*>(matrix) + first_channel + own, row, channels * int{sizeof(T)});
#pragma unroll
  for (int panel = 0; panel < Width; panel += Mma::kTileK) {
    ptx::copy_async_or_clear(stage + Mma::element_at(k, first_mn + panel + own), from + panel,
                             row >= 0 && first_channel + panel + own < channels);
  }
}

template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kTensorThreads, tuning::wide_weight_blocks_per_sm(N))
    wide_weight_kernel(const WeightProblem problem, const int stages, const PairSlices slices) {
  if constexpr (kInThisImage<N>) {
    constexpr int kM = lesser(N, 128), kBatch = tuning::wide_weight_pair_batch(N);
    using Mma = TileMma<Arithmetic, kM, N, Major::mn>;
    const Mainloop<Mma> mainloop{stages};
    auto& pairs = mainloop.template table<int2[kBatch]>();
    const WeightTile tile(problem, slices, kM, N);
    if (tile.slice.length() == 0) return pdl_wait();

    Mma mma;
#pragma unroll 1
    for (int first = 0; first < tile.slice.length(); first += kBatch) {
      tile.slice.load_pairs<kTensorThreads>(problem, first, pairs);
      const int2* next = pairs;
      mainloop.run(mma, ceil_div(min(tile.slice.length() - first, kBatch), Mma::kTileK), [&](char* stage) {
#pragma unroll
        for (int line = 0; line < Mma::kTileK; line += kLinesAtOnce) {
          const int k = line + static_cast<int>(threadIdx.x / kLineChunks);
          const int2 pair = next[k];
          copy_row<Mma, kM>(stage, k, 0, problem.features, pair.x, tile.first_row, problem.in_channels);
          copy_row<Mma, N>(stage, k, kM, problem.grad, pair.y, tile.first_column, problem.out_channels);
        }
        next += Mma::kTileK;
        return true;
      });
    }
    // Each half of a fragment gives a lane two columns of one row.
#pragma unroll
    for (int half = 0; half < 2 * Mma::kFragmentsM; ++half) {
      const int row = tile.first_row + Mma::first_row() + 8 * half + warp_lane() / 4;
      const int column = tile.first_column + Mma::first_column() + warp_lane() % 4 * 2;
      if (row >= problem.in_channels) continue;
      float* to = tile.partials<float>(problem, slices, row) + column;
#pragma unroll
      for (int j = 0; j < Mma::kFragmentsN; ++j) {
        const float* two = mma.accumulators + (half / 2 * Mma::kFragmentsN + j) * 4 + half % 2 * 2;
        if (column + 8 * j < problem.out_channels)
          reinterpret_cast<float2*>(to)[ptrdiff_t{4} * j] = make_float2(two[0], two[1]);
      }
    }
    pdl_wait();
  }
}

void launch_wide_weight(const WeightProblem& problem, const WeightPlan& plan, const PairSlices& slices,
                        const Call& call) {
  with_arithmetic(plan.math, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    auto kernel = plan.tile_n == 64 ? wide_weight_kernel<Arithmetic, 64> : wide_weight_kernel<Arithmetic, 128>;
    if constexpr (kSuitsWgmma<Arithmetic, Major::mn>) {
      if (plan.tile_n == 256) kernel = wide_weight_kernel<Arithmetic, 256>;
    }
    launch(call, kernel, Grid{plan.blocks, kTensorThreads, static_cast<size_t>(plan.shared_bytes)}.with_pdl(), problem,
           plan.stages, slices);
  });
}

}  // namespace fatops::detail::convolution
