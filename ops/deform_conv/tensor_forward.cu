// The forward pass as an implicit GEMM on the tensor cores of sm_80 and later. A is sampled into registers or shared
// memory while other products run, so no column reaches global memory.
#include "core/cuda/ring.cuh"
#include "core/cuda/specialised_ptx.cuh"
#include "core/layout.h"
#include "deform_conv/fragment_sampler.cuh"
#include "deform_conv/tensor_job.cuh"
#include "deform_conv/tile_sampler.cuh"

namespace fatops::detail::deformable {

// Every warp both samples and multiplies. A block takes one job.
template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kTensorThreads, tuning::lockstep_blocks_per_sm(FATOPS_ARCH, N))
    lockstep_forward_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm,
                            const FATOPS_GRID_CONSTANT TensorLaunch launch) {
  // On sm_90a the kernels below take all that `wgmma` can.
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
    __shared__ RingBarriers<tuning::kStages> ring;
    char* const stages = ptx::aligned_dynamic_shared();
    ring.init_for_bulk_copies(kSamplingWarps + 1, kTensorWarps);
    __syncthreads();
    const auto first_job = static_cast<int>(blockIdx.x), blocks = static_cast<int>(gridDim.x);
    RingPosition at;
    if (block_warp() < kTensorWarps) {
      ptx::raise_registers<N == 256 ? 160 : 96>();
      FATOPS_KEEP_LOOP
      for (int index = first_job; index < launch.jobs; index += blocks) {
        Mma mma;
        start_job(gemm, launch, Job<N>(gemm, launch, index), mma);
        FATOPS_KEEP_LOOP
        for (int steps = Job<N>(gemm, launch, index).steps; steps > 0; --steps) {
          ring.wait_until_full(at);
          // This fence waits for the thread's loads, so it is here and not among those that sample.
          ptx::fence_proxy_async();
          mma.template before_loads<N == 256 ? 128 : 64>(stages + at.slot * Mma::kStageBytes);
          mma.wait();
          if (warp_lane() == 0) ring.release(at);
          at.advance(tuning::kStages);
        }
        finish_job<Arithmetic>(gemm, launch, Job<N>(gemm, launch, index), mma);
      }
    } else {
      ptx::lower_registers<N == 256 ? 96 : 72>();
      const int warp = block_warp() - kTensorWarps;
      FATOPS_KEEP_LOOP
      for (int index = first_job; index < launch.jobs; index += blocks) {
        const Job<N> job(gemm, launch, index);
        TileSampler<Arithmetic, kSamplingWarps> sampler(gemm, launch.table, stages + tuning::kStages * Mma::kStageBytes,
                                                        warp, job.tile, job.first_step);
        const char* b = job.weight(gemm, launch);
        FATOPS_KEEP_LOOP
        for (int step = 0; step < job.steps; ++step, b += ptrdiff_t{N} * kLineBytes) {
          char* const stage = stages + at.slot * Mma::kStageBytes;
          sampler.template sample<kWarpSize / kSamplingWarps>(stage, [&] {
            ring.wait_until_empty(at);
            if (block_thread() == kTensorThreads)
              ring.fill_by_bulk_copy(at, stage + kTileM * kLineBytes, b, N * kLineBytes);
          });
          __syncwarp();
          if (warp_lane() == 0) ring.fill(at);
          at.advance(tuning::kStages);
        }
      }
      pdl_launch_dependents();
    }
  }
}

// Every warp samples its own operand of `wgmma` in registers, so shared memory carries only B. Its bandwidth, which the
// L1 cache shares, is what bounds the kernel above. A block takes one job.
template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kTensorThreads, 1)
    register_forward_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm,
                            const FATOPS_GRID_CONSTANT TensorLaunch launch) {
  if constexpr (ptx::kHasWgmma) {
    using Mma = ForwardMma<Arithmetic, N>;
    constexpr int kStages = tuning::kWeightStages, kStageBytes = N * kLineBytes;
    __shared__ RingBarriers<kStages> ring;
    char* const stages = ptx::aligned_dynamic_shared();
    ring.init_for_bulk_copies(1, kTensorWarps);
    __syncthreads();
    const Job<N> job(gemm, launch, static_cast<int>(blockIdx.x));
    FragmentSampler<Arithmetic> sampler(gemm, launch.table, stages + kStages * kStageBytes, job.tile, job.first_step);
    const char* const b = job.weight(gemm, launch);
    RingPosition at, filling;
    const auto copy_b = [&](int step) {
      if (block_thread() == 0 && step < job.steps) {
        ring.wait_until_empty(filling);
        ring.fill_by_bulk_copy(filling, stages + filling.slot * kStageBytes, b + ptrdiff_t{step} * kStageBytes,
                               kStageBytes);
      }
      __syncwarp();
      filling.advance(kStages);
    };
    FATOPS_KEEP_LOOP
    for (int step = 0; step < kStages - 1; ++step) copy_b(step);
    Mma mma;
    start_job(gemm, launch, job, mma);
    FATOPS_KEEP_LOOP
    for (int step = 0; step < job.steps; ++step) {
      uint32_t a[Mma::kSteps][4];
      sampler.sample(a, step + 1 == job.steps);
      ring.wait_until_full(at);
      mma.multiply(a, stages + at.slot * kStageBytes);
      copy_b(step + kStages - 1);
      mma.wait();
      if (warp_lane() == 0) ring.release(at);
      at.advance(kStages);
    }
    pdl_launch_dependents();
    finish_job<Arithmetic>(gemm, launch, job, mma);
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
  const TableShape table{plan_.slots,
                         plan_.streams,
                         Divisor(plan_.sample_chunks),
                         plan_.span / plan_.sample_chunks,
                         kStepChunks / plan_.span,
                         kStepChunks % plan_.span};
  const TensorLaunch settings{bias_,        partials_,   plan_.steps, table,
                              stores_pairs, whole_tiles, jobs,        Divisor(plan_.slices)};
  const auto shared_bytes = static_cast<size_t>(plan_.shared_bytes);
  convolution::with_arithmetic(plan_.math, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    const auto launch_both = [&](auto tile_n) {
      const Grid for_each_job = Grid{jobs, kTensorThreads, shared_bytes}.with_pdl();
      if constexpr (!std::is_same_v<Arithmetic, convolution::SplitTf32>) {
        const Grid persistent{lesser(jobs, call.gpu().multiprocessors),
                              kTensorThreads + kWarpSize * tuning::sampling_warps(tile_n), shared_bytes};
        if (plan_.mainloop == ForwardMainloop::specialised)
          launch(call, specialised_forward_kernel<Arithmetic, tile_n>, persistent.with_pdl(), gemm, settings);
        if (plan_.mainloop == ForwardMainloop::in_registers)
          launch(call, register_forward_kernel<Arithmetic, tile_n>, for_each_job, gemm, settings);
      }
      if constexpr (tile_n < 256) {
        if (plan_.mainloop == ForwardMainloop::lockstep)
          launch(call, lockstep_forward_kernel<Arithmetic, tile_n>, for_each_job, gemm, settings);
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
