// The forward pass as an implicit GEMM on the tensor cores of sm_80 and later. A is sampled into shared memory while
// the products of earlier stages run, so no column reaches global memory.
#include "core/cuda/ring.cuh"
#include "core/cuda/specialised_ptx.cuh"
#include "core/layout.h"
#include "deform_conv/tile_sampler.cuh"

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

// Every warp both samples and multiplies. A block takes one job.
template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kTensorThreads, tuning::lockstep_blocks_per_sm(FATOPS_ARCH, N))
    lockstep_forward_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm,
                            const FATOPS_GRID_CONSTANT TensorLaunch launch) {
  // On sm_90a the kernel below takes all that `wgmma` can.
  if constexpr (FATOPS_ARCH >= convolution::kTensorArch &&
                (!ptx::kHasWgmma || std::is_same_v<Arithmetic, convolution::SplitTf32>)) {
    using Mma = ForwardMma<Arithmetic, N>;
    const Job<N> job(gemm, launch, static_cast<int>(blockIdx.x));
    const convolution::Mainloop<Mma> mainloop{tuning::kStages};
    TileSampler<Arithmetic, kTensorWarps> sampler(gemm, launch.table, &mainloop.template table<char>(), block_warp(),
                                                  job.tile, job.first_step);
    const char* b = job.weight(gemm, launch) + block_thread() * kChunkBytes;
    Mma mma;
    start_job(gemm, launch, job, mma);
    mainloop.run(mma, job.steps, [&](char* stage) {
      sampler.template sample<N == 64 || tuning::lockstep_blocks_per_sm(FATOPS_ARCH, N) == 1 ? 4 : 2>(stage, [&] {
#pragma unroll
        for (int first = 0; first < N * kLineBytes; first += kTensorThreads * kChunkBytes)
          ptx::copy_async(stage + kTileM * kLineBytes + block_thread() * kChunkBytes + first, b + first, kChunkBytes);
      });
      b += ptrdiff_t{N} * kLineBytes;
      return true;
    });
    pdl_launch_dependents();
    finish_job<Arithmetic>(gemm, launch, job, mma);
  }
}

// Two warpgroups only multiply, and the others only sample. A block stays for every `gridDim.x`-th job, so the next
// job's sampling overlaps the stores of the last.
template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kTensorThreads + kWarpSize * tuning::sampling_warps(N), 1)
    specialised_forward_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm,
                               const FATOPS_GRID_CONSTANT TensorLaunch launch) {
  if constexpr (ptx::kHasWgmma) {
    using Mma = ForwardMma<Arithmetic, N>;
    constexpr int kSamplingWarps = tuning::sampling_warps(N);
    __shared__ ptx::Mbarrier filled[tuning::kStages], freed[tuning::kStages];
    char* const stages = ptx::aligned_dynamic_shared();
    if (block_thread() < tuning::kStages) {
      ptx::mbarrier_init(filled[block_thread()], kSamplingWarps + 1);
      ptx::mbarrier_init(freed[block_thread()], kTensorWarps);
      ptx::fence_proxy_async();
    }
    __syncthreads();
    const auto first_job = static_cast<int>(blockIdx.x), blocks = static_cast<int>(gridDim.x);
    RingPosition ring;
    if (block_warp() < kTensorWarps) {
      if constexpr (N != 128) ptx::raise_registers<N == 64 ? 96 : 160>();
      FATOPS_KEEP_LOOP
      for (int index = first_job; index < launch.jobs; index += blocks) {
        Mma mma;
        start_job(gemm, launch, Job<N>(gemm, launch, index), mma);
        FATOPS_KEEP_LOOP
        for (int steps = Job<N>(gemm, launch, index).steps; steps > 0; --steps) {
          ptx::mbarrier_wait(filled[ring.slot], ring.lap);
          // This fence waits for the thread's loads, so it is here and not among those that sample.
          ptx::fence_proxy_async();
          mma.template before_loads<lesser(N, 128)>(stages + ring.slot * Mma::kStageBytes);
          mma.wait();
          if (warp_lane() == 0) ptx::mbarrier_arrive(freed[ring.slot]);
          ring.advance(tuning::kStages);
        }
        finish_job<Arithmetic>(gemm, launch, Job<N>(gemm, launch, index), mma);
      }
    } else {
      if constexpr (N != 128) ptx::lower_registers<N == 64 ? 72 : 96>();
      const int warp = block_warp() - kTensorWarps;
      FATOPS_KEEP_LOOP
      for (int index = first_job; index < launch.jobs; index += blocks) {
        const Job<N> job(gemm, launch, index);
        TileSampler<Arithmetic, kSamplingWarps> sampler(gemm, launch.table, stages + tuning::kStages * Mma::kStageBytes,
                                                        warp, job.tile, job.first_step);
        const char* b = job.weight(gemm, launch);
        FATOPS_KEEP_LOOP
        for (int step = 0; step < job.steps; ++step, b += ptrdiff_t{N} * kLineBytes) {
          char* const stage = stages + ring.slot * Mma::kStageBytes;
          sampler.template sample<kWarpSize / kSamplingWarps>(stage, [&] {
            ptx::mbarrier_wait(freed[ring.slot], ring.lap ^ 1);
            if (block_thread() == kTensorThreads)
              ptx::copy_bulk(stage + kTileM * kLineBytes, b, N * kLineBytes, filled[ring.slot]);
          });
          __syncwarp();
          if (warp_lane() == 0) ptx::mbarrier_arrive(filled[ring.slot]);
          ring.advance(tuning::kStages);
        }
      }
      pdl_launch_dependents();
    }
  }
}

// A block adds up one fragment of each thread of a split tile, in the order of the slices.
template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kTensorThreads)
    add_slices_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm, const FATOPS_GRID_CONSTANT TensorLaunch launch) {
  if constexpr (FATOPS_ARCH >= convolution::kTensorArch && (N < 256 || ptx::kHasWgmma)) {
    using Mma = ForwardMma<Arithmetic, N>;
    constexpr int kFragments = Mma::kFragmentsM * Mma::kFragmentsN;
    const unsigned split_tile = blockIdx.x / kFragments, slices = launch.slices.value();
    const auto fragment = static_cast<int>(blockIdx.x % kFragments);
    const float4* from =
        launch.partials + (int64_t{split_tile} * slices * kFragments + fragment) * kTensorThreads + block_thread();
    float sums[4] = {};
    pdl_wait();
    // Whole batches, so that no remainder is loaded one slice at a time.
    constexpr unsigned kBatch = 16;
    FATOPS_KEEP_LOOP
    for (unsigned first = 0; first < slices; first += kBatch, from += int64_t{kBatch} * kFragments * kTensorThreads) {
      float4 parts[kBatch] = {};
#pragma unroll
      for (unsigned own = 0; own < kBatch; ++own) {
        if (first + own < slices) parts[own] = __ldcg(from + int64_t{own} * kFragments * kTensorThreads);
      }
#pragma unroll
      for (const float4& part : parts) {
        sums[0] += part.x;
        sums[1] += part.y;
        sums[2] += part.z;
        sums[3] += part.w;
      }
    }
    store_fragments<Arithmetic, N, 1>(gemm, launch, gemm.tile(launch.whole_tiles + split_tile, kTileM, N),
                                      fragment / Mma::kFragmentsN, fragment % Mma::kFragmentsN, sums);
  }
}

TensorForward::TensorForward(const ForwardPlan& plan, Preparation& work, Call& call)
    : plan_(plan),
      bias_(call.scratch<float4>(int64_t{work.weight.groups} * work.weight.rows.value())),
      partials_(call.scratch<float4>(int64_t{plan.split_tiles} * plan.slices * kTileM * plan.tile_n / 4)) {
  work.bias_fragments = bias_;
  if (plan.math == Math::tf32) work.weight.gain = kTf32Gain;
}

void TensorForward::run(const ForwardGemm& gemm, const Call& call) const {
  const Planes& output = gemm.sampler.output;
  const bool stores_pairs = output.channel_stride == 1 && gemm.sampler.shape.group_outputs() % 2 == 0 &&
                            output.pixel_stride % 2 == 0 && output.item_stride % 2 == 0 &&
                            is_aligned(output.elements.data, 2 * size_of(output.elements.dtype));
  const auto whole_tiles = static_cast<int>(plan_.tiles - plan_.split_tiles);
  const int jobs = whole_tiles + plan_.split_tiles * plan_.slices;
  const TensorLaunch settings{
      bias_,        partials_,
      plan_.steps,  {plan_.slots, plan_.streams, kStepChunks / plan_.span, kStepChunks % plan_.span},
      stores_pairs, whole_tiles,
      jobs,         Divisor(plan_.slices)};
  const auto shared_bytes = static_cast<size_t>(plan_.shared_bytes);
  convolution::with_arithmetic(plan_.math, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    const auto launch_both = [&](auto tile_n) {
      if constexpr (!std::is_same_v<Arithmetic, convolution::SplitTf32>) {
        const Grid grid{lesser(jobs, call.gpu().multiprocessors),
                        kTensorThreads + kWarpSize * tuning::sampling_warps(tile_n), shared_bytes};
        if (plan_.is_specialised)
          launch(call, specialised_forward_kernel<Arithmetic, tile_n>, grid.with_pdl(), gemm, settings);
      }
      if constexpr (tile_n < 256) {
        const Grid grid{jobs, kTensorThreads, shared_bytes};
        if (!plan_.is_specialised)
          launch(call, lockstep_forward_kernel<Arithmetic, tile_n>, grid.with_pdl(), gemm, settings);
      }
      const int64_t fragments = int64_t{plan_.split_tiles} * kTileM * tile_n / 4;
      launch(call, add_slices_kernel<Arithmetic, tile_n>, grid_for(fragments, kTensorThreads).with_pdl(), gemm,
             settings);
    };
    if constexpr (!std::is_same_v<Arithmetic, convolution::SplitTf32>) {
      if (plan_.tile_n == 256) return launch_both(std::integral_constant<int, 256>{});
    }
    if (plan_.tile_n == 128) return launch_both(std::integral_constant<int, 128>{});
    launch_both(std::integral_constant<int, 64>{});
  });
}

}  // namespace fatops::detail::deformable
