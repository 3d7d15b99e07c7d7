// What a block of the tensor cores' forward kernels computes, and how it starts and stores its sums.
#pragma once

#include "deform_conv/sample_table.cuh"

namespace fatops::detail::deformable {

using convolution::kTensorThreads;
using convolution::kTensorWarps;

template <typename Arithmetic, int N>
using ForwardMma = convolution::TileMma<Arithmetic, kTileM, N, convolution::Major::k>;

struct TensorLaunch {
  const float4* bias;
  float4* partials;
  int steps;
  TableShape table;
  bool stores_pairs;
  int whole_tiles;
  int jobs;
  Divisor slices;
};

// A whole tile, or after those a slice of one along K.
template <int N>
struct Job {
  int slice;  // Among all, or negative.
  ForwardGemm::Tile tile;
  int first_step = 0;
  int steps;

  __device__ __forceinline__ Job(const ForwardGemm& gemm, const TensorLaunch& launch, int index)
      : slice(index - launch.whole_tiles), steps(launch.steps) {
    if (slice >= 0) {
      index = slice;
      const int part = launch.slices.split(index);
      index += launch.whole_tiles;
      first_step = launch.slices.quotient(part * steps);
      steps = launch.slices.quotient((part + 1) * steps) - first_step;
    }
    tile = gemm.tile(index, kTileM, N);
  }

  // The stages of B follow one another from here.
  __device__ __forceinline__ const char* weight(const ForwardGemm& gemm, const TensorLaunch& launch) const {
    const int64_t step = int64_t{tile.group * gemm.tiles_n + tile.first_column / N} * launch.steps + first_step;
    return static_cast<const char*>(gemm.weight) + step * N * kLineBytes;
  }
};

// The sums start as the bias, whose loads are then all in flight at once.
template <typename Mma, int N>
__device__ __forceinline__ void start_job(const ForwardGemm& gemm, const TensorLaunch& launch, const Job<N>& job,
                                          Mma& mma) {
  pdl_wait();
  const int groups_before = job.tile.group + (job.first_step > 0 ? gemm.sampler.shape.groups : 0);
  const float4* bias = launch.bias +
                       (int64_t{groups_before} * gemm.tiles_n * N + job.tile.first_column + Mma::first_column()) / 2 +
                       warp_lane() % 4;
#pragma unroll
  for (int index = 0; index < Mma::kFragmentsM * Mma::kFragmentsN; ++index) {
    const float4 fragment = bias[ptrdiff_t{4} * (index % Mma::kFragmentsN)];
    memcpy(mma.accumulators + 4 * index, &fragment, sizeof(fragment));
  }
}

// Stores `Count` fragments of a warp's row `i` of them, from fragment `first` on.
template <typename Arithmetic, int N, int Count>
__device__ __forceinline__ void store_fragments(const ForwardGemm& gemm, const TensorLaunch& launch,
                                                const ForwardGemm::Tile& tile, int i, int first, const float* sums) {
  using Mma = ForwardMma<Arithmetic, N>;
  using T = typename Mma::T;
  const Sampler& sampler = gemm.sampler;
  const int outputs = sampler.shape.group_outputs();
  const int column = tile.first_column + Mma::first_column() + 8 * first + warp_lane() % 4 * 2;
  const int64_t stride = sampler.output.channel_stride;
  const int row = tile.first_row + Mma::first_row() + 16 * i + warp_lane() / 4;
  T* to[2];
  int columns[2];  // From this thread's first on.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int last = sampler.shape.out_pixels() - 1;
    to[half] = sampler.output_element<T>(gemm.strips[min(row + 8 * half, last)], tile.group * outputs + column);
    columns[half] = row + 8 * half <= last ? outputs - column : 0;
  }
  const auto for_each_pair = [&](const auto& body) {
#pragma unroll
    for (int j = 0; j < Count; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) body(half, 8 * j, sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
    }
  };
  if (launch.stores_pairs) {
    for_each_pair([&](int half, int own, float left, float right) {
      if (own < columns[half]) store_narrowed<T, 2>(to[half] + own, {left, right});
    });
  } else {
    for_each_pair([&](int half, int own, float left, float right) {
      if (own < columns[half]) to[half][0] = narrow<T>(left);
      if (own + 1 < columns[half]) to[half][stride] = narrow<T>(right);
      to[half] += 8 * stride;
    });
  }
  // Splitting an infinity gives NaN, so such sums are taken again from the formula.
  if constexpr (std::is_same_v<Arithmetic, convolution::SplitTf32>) {
    static_assert(4 * Count <= 32);
    unsigned spoilt = 0;
#pragma unroll
    for (int index = 0; index < 4 * Count; ++index) spoilt |= std::isfinite(sums[index]) ? 0 : 1U << index;
    FATOPS_KEEP_LOOP
    for (; spoilt != 0; spoilt &= spoilt - 1) {
      const int index = __ffs(static_cast<int>(spoilt)) - 1;
      const int own_row = row + index / 2 % 2 * 8, own_column = column + index / 4 * 8 + index % 2;
      if (own_row < sampler.shape.out_pixels() && own_column < outputs)
        sampler.compute_directly<T, 1>(gemm.strips[own_row], tile.group, own_column);
    }
  }
}

template <typename Arithmetic, int N>
__device__ __forceinline__ void finish_job(const ForwardGemm& gemm, const TensorLaunch& launch, const Job<N>& job,
                                           const ForwardMma<Arithmetic, N>& mma) {
  using Mma = ForwardMma<Arithmetic, N>;
  if (job.slice >= 0) {
    constexpr int kFragments = Mma::kFragmentsM * Mma::kFragmentsN;
    float4* const to = launch.partials + int64_t{job.slice} * kFragments * kTensorThreads + block_thread();
#pragma unroll
    for (int index = 0; index < kFragments; ++index) {
      const float* sums = mma.accumulators + 4 * index;
      to[ptrdiff_t{index} * kTensorThreads] = make_float4(sums[0], sums[1], sums[2], sums[3]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < Mma::kFragmentsM; ++i) {
    store_fragments<Arithmetic, N, Mma::kFragmentsN>(gemm, launch, job.tile, i, 0,
                                                     mma.accumulators + 4 * i * Mma::kFragmentsN);
  }
}

}  // namespace fatops::detail::deformable
