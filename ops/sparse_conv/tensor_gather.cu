// The forward pass and the features' gradient as an implicit GEMM on the tensor cores of sm_80 and later.
//
// A tile has rows with similar neighbours. Its K is the 16-byte chunks of all the offsets that some row of the tile
// has, end to end. So a stage holds two offsets of 32 channels, eight of 3, or two thirds of one of 96, and no width is
// padded by more than a chunk.
//
// Most tiles have only a few stages. So a block takes one tile after another, and its warps are specialised: four
// producers look up neighbours and fill stages, running ahead into later tiles, while eight consumers multiply.
#include "core/layout.h"
#include "sparse_conv/gather_producer.cuh"
#include "sparse_conv/tuning.h"

namespace fatops::detail::convolution {

// Which of a tile's stages have some offset that a warp wants. The lanes decide on 32 stages at a time.
class WantedSteps {
 public:
  // For the whole warp, as is `has`.
  __device__ WantedSteps(unsigned offsets, unsigned wanted, int chunks_per_offset)
      : chunks_per_offset_(chunks_per_offset) {
    ranks_ = ((offsets & wanted) >> warp_lane() & 1) << __popc(offsets & lanes_before());
#if FATOPS_ARCH >= 80  // No earlier image has this kernel.
    ranks_ = __reduce_or_sync(kWholeWarp, ranks_);
#endif
  }

  // For each step in turn.
  __device__ __forceinline__ bool has(int step) {
    if (step % kWarpSize == 0) {
      const auto chunk = static_cast<unsigned>(step + warp_lane()) * kLineChunks;
      const unsigned first = chunk / chunks_per_offset_, last = (chunk + kLineChunks - 1) / chunks_per_offset_;
      steps_ = __ballot_sync(kWholeWarp, (ranks_ >> first % kOffsetsPerPass & ((2U << (last - first)) - 1)) != 0);
    }
    return (steps_ >> step % kWarpSize & 1) != 0;
  }

 private:
  unsigned ranks_;  // Of the wanted offsets among the tile's.
  unsigned chunks_per_offset_;
  unsigned steps_ = 0;
};

template <typename Arithmetic, int N>
class GatherConsumer {
  static constexpr bool kUsesWgmma = ptx::kHasWgmma && kSuitsWgmma<Arithmetic, Major::k>;

 public:
  using Mma = TileMma<Arithmetic, kGatherTileM, N, Major::k>;

  // Split TF32's stages are slow enough to hide every thread's own arrival. `wgmma` reads for whole warps.
  static constexpr int kStageReaders = std::is_same_v<Arithmetic, SplitTf32> ? kTensorThreads : kTensorWarps;

  __device__ GatherConsumer(const GatherProblem& problem, GatherPipeline<N>& pipeline, int stages, int first_column)
      : problem_(problem), pipeline_(pipeline), stages_(stages), first_column_(first_column) {}

  __device__ __forceinline__ void run(const TileSchedule& schedule) {
    pdl_wait();
    RingPosition note_at;
#pragma unroll 1
    for (bool has_tile = true; has_tile;) {
      Mma mma;
#pragma unroll 1
      for (int remaining = problem_.volume;; note_at.advance(kTilesInFlight)) {
        pipeline_.note_ring.wait_until_full(note_at);
        multiply(pipeline_.notes[note_at.slot], mma);
        remaining -= kOffsetsPerPass;
        if (remaining <= 0) break;
        pipeline_.note_ring.release(note_at);
      }
      const TileNote& note = pipeline_.notes[note_at.slot];
      has_tile = note.has_next != 0;
      if (!has_tile) pdl_launch_dependents();
      if (pipeline_.scheduler.reduce(schedule, note.tile, mma.accumulators)) {
        TensorEpilogue<Mma>(problem_, note.rows, pipeline_.bias, first_column_).run(mma.accumulators);
      }
      pipeline_.note_ring.release(note_at);
      note_at.advance(kTilesInFlight);
    }
  }

 private:
  __device__ __forceinline__ void multiply(const TileNote& note, Mma& mma) {
    const unsigned offsets = pipeline_.scheduler.share_of(note.tile, note.offsets_of<kGatherTileM>(0));
    const int chunks = problem_.k / kPerVector<typename Mma::T>,
              steps = ceil_div(__popc(offsets) * chunks, kLineChunks);
    WantedSteps wanted(offsets, note.offsets_of<greater(Mma::kRowsTogether, kProducerRows)>(Mma::first_row()), chunks);
    const char* const first_stage = pipeline_.first_stage(problem_.volume);
    auto& ring = pipeline_.stage_ring;
    RingPosition previous;
    bool is_full = false;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const bool is_wanted = wanted.has(step);
      const RingPosition at = stage_at_;
      const char* stage = first_stage + at.slot * pipeline_.kStageBytes;
      if (!is_full) ring.wait_until_full(at);
      stage_at_.advance(stages_);
      if constexpr (kUsesWgmma) {
        // A stage's products run on while the next one's are started, so that the tensor cores never drain.
        if (is_wanted) {
          Mma::fence_loads();
          mma.before_loads(stage);
          ptx::wgmma_wait_for_all_but_last();
        } else {
          mma.wait();
        }
        if (step > 0) ring.release_as_warp(previous);
        previous = at;
      } else {
        is_full = ring.is_full(stage_at_);
        if constexpr (std::is_same_v<Arithmetic, SplitTf32>) {
          if (is_wanted) mma.multiply_in_pairs_of_steps(stage);
          ring.release(at);
        } else {
          if (is_wanted) mma.after_loads(stage);
          ring.release_as_warp(at);
        }
      }
    }
    mma.wait();
    if (kUsesWgmma && steps > 0) ring.release_as_warp(previous);
  }

  const GatherProblem& problem_;
  GatherPipeline<N>& pipeline_;
  int stages_;
  int first_column_;
  RingPosition stage_at_;
};

// The other images compile an empty kernel, which no plan chooses.
template <typename Arithmetic, int N>
constexpr bool kHasGatherTile = kInThisImage<N> || (kInThisImage<128> && std::is_same_v<Arithmetic, SplitTf32>);

template <typename Arithmetic, int N>
constexpr int kBlocksPerSm = tuning::gather_blocks_per_sm(
    N, sizeof(Element<Arithmetic>) == 4 && !(ptx::kHasWgmma && kSuitsWgmma<Arithmetic, Major::k>));

// Here `problem.b` is [volume, n, k], and `k` is whole chunks.
template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kGatherThreads, (kBlocksPerSm<Arithmetic, N>))
    tensor_gather_kernel(const GatherProblem problem, const int stages, const TileSchedule schedule,
                         const bool releases_early) {
  if constexpr (kHasGatherTile<Arithmetic, N>) {
    using Consumer = GatherConsumer<Arithmetic, N>;
    using Producer = GatherProducer<Element<Arithmetic>, N, Consumer::Mma::kRowsTogether>;
    auto& pipeline = *dynamic_shared<GatherPipeline<N>>();
    const unsigned tiles_n = ceil_div(problem.n, N);
    const auto first_column = static_cast<int>(blockIdx.x % tiles_n * N);
    pipeline.init(Consumer::kStageReaders);
    pipeline.scheduler.start(schedule, tiles_n);
    if (pipeline.scheduler.tile_of(schedule.plan, 0) < 0) return pdl_wait();
    // The shuffle shows the compiler that a warp does not diverge here.
    if (__shfl_sync(kWholeWarp, block_warp(), 0) < kTensorWarps) {
      Consumer(problem, pipeline, stages, first_column).run(schedule);
    } else {
      Producer(problem, pipeline, stages, first_column).run(schedule, releases_early);
    }
  }
}

namespace {

// A caller's schedule is the masks, and then the counters.
constexpr int kScheduleCounters = kSparseConvScheduleSize - kMaxStreamKTiles;

// All that comes before the GEMM, in one launch: a block for each mask, and then the packing.
struct Preparation {
  Packing a;
  Packing b;
  unsigned masks = 0;
  unsigned counters = 0;  // To clear.
  unsigned a_blocks = 0;
};

template <typename T>
__global__ void __launch_bounds__(kTensorThreads)
    prepare_kernel(const GatherProblem problem, const TileSchedule schedule, const Preparation work) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    constexpr int kRows = kGatherTileM / kTensorWarps;
    __shared__ unsigned present[kTensorWarps];
    pdl_wait();
    pdl_launch_dependents();
    FATOPS_KEEP_LOOP
    for (int64_t index = global_thread(); index < work.counters; index += int64_t{gridDim.x} * kTensorThreads)
      schedule.counters[index] = 0;
    if (const unsigned tile = blockIdx.x; tile < work.masks) {
      SlabNeighbors<kRows> neighbors;
      neighbors.load(problem, {problem, static_cast<int>(tile) * kGatherTileM + block_warp() * kRows}, 0);
      const unsigned offsets = neighbors.present(problem, 0);
      if (warp_lane() == 0) present[block_warp()] = offsets;
      __syncthreads();
      unsigned all = 0;
      for (const unsigned of_slab : present) all |= of_slab;
      if (block_thread() == 0) schedule.masks[tile] = all;
    } else if (const unsigned block = blockIdx.x - work.masks; block < work.a_blocks) {
      work.a.copy<T>(block * kTensorWarps + block_warp());
    } else if (work.b.to != nullptr) {
      work.b.copy<T>((block - work.a_blocks) * kTensorWarps + block_warp());
    }
  }
}

// With nothing to prepare, nothing is launched. The kernel's first act is to wait, so its launch can overlap whatever
// precedes the call.
template <typename T>
void prepare(const GatherProblem& problem, const TileSchedule& schedule, Preparation work, PdlChain& chain,
             const Call& call) {
  work.a_blocks = ceil_div(work.a.warps<T>(), kTensorWarps);
  const int64_t blocks = ceil_div(work.b.warps<T>(), kTensorWarps) + work.masks + work.a_blocks;
  const Grid grid = chain.next({greater<int64_t>(blocks, work.counters > 0 ? 1 : 0), kTensorThreads});
  launch(call, prepare_kernel<T>, grid.with_pdl(), problem, schedule, work);
}

unsigned masks_of(const GatherProblem& problem, const SchedulePlan& plan) {
  return plan.kind == Scheduling::stream_k ? ceil_div(problem.m, kGatherTileM) : 0;
}

template <typename Arithmetic>
auto gather_kernel_for(int tile_n) {
  if constexpr (kSuitsWgmma<Arithmetic, Major::k>) {
    if (tile_n == 256) return tensor_gather_kernel<Arithmetic, 256>;
  }
  if constexpr (!std::is_same_v<Arithmetic, Tf32>) {
    if (tile_n == 96) return tensor_gather_kernel<Arithmetic, 96>;
  }
  if (tile_n == 32) return tensor_gather_kernel<Arithmetic, 32>;
  return tile_n == 128 ? tensor_gather_kernel<Arithmetic, 128> : tensor_gather_kernel<Arithmetic, 64>;
}

void point_into(int32_t* words, int masks, TileSchedule& schedule) {
  schedule.masks = reinterpret_cast<uint32_t*>(words);
  schedule.counters = reinterpret_cast<unsigned*>(words + masks);
}

}  // namespace

TensorGather::TensorGather(const Problem& problem, const GatherPlan& plan, Call& call)
    : plan_(plan), problem_(problem.gather), schedule_{plan.schedule}, follows_layer_(problem.follows_layer) {
  const Matrix& a = problem.gather.a;
  const int per_chunk = kChunkBytes / static_cast<int>(size_of(problem.dtype));
  problem_.k = round_up(problem_.k, per_chunk);
  if (!a.is_in_chunks()) {
    a_ = {View{a.data, problem.dtype, {}, 3, {1, problem_.a_rows, problem.gather.k}, {0, a.pitch, 1}}, problem.dtype,
          call};
    problem_.a = {a_.to, problem_.k, kChunkBytes};
  }
  const View b = swap_axes(problem.b, 1, 2);
  problem_.b = b.data;
  if (b.dtype != problem.dtype || !is_contiguous(b) || !is_aligned(b.data, kChunkBytes) || b.sizes[2] != problem_.k) {
    b_ = {b, problem.dtype, call};
    problem_.b = b_.to;
  }
  if (plan.schedule.kind == Scheduling::fixed) return;
  if (plan.schedule.kind == Scheduling::stream_k) {
    const int64_t slots = int64_t{plan.schedule.workers} * plan.tiles_n;
    schedule_.partials = call.scratch<float4>(slots * kGatherTileM * plan.tile_n / 4);
  }
  const auto masks = static_cast<int>(masks_of(problem_, plan.schedule));
  const int64_t counters = counters_of(plan.schedule, plan.tiles_n);
  schedule_.is_ready = problem.schedule != nullptr && counters <= kScheduleCounters;
  schedule_.is_ready ? point_into(problem.schedule, kMaxStreamKTiles, schedule_)
                     : point_into(call.scratch<int32_t>(masks + counters), masks, schedule_);
}

void TensorGather::run(const Call& call, PdlChain& chain) const {
  with_arithmetic(plan_.math, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    Preparation work{a_, b_};
    if (!schedule_.is_ready) {
      work.masks = masks_of(problem_, plan_.schedule);
      work.counters = static_cast<unsigned>(counters_of(plan_.schedule, plan_.tiles_n));
    }
    prepare<Element<Arithmetic>>(problem_, schedule_, work, chain, call);
    const int64_t blocks = int64_t{plan_.schedule.workers} * plan_.tiles_n;
    Grid grid = chain.next({blocks, plan_.threads, static_cast<size_t>(plan_.shared_bytes)});
    grid.uses_pdl |= follows_layer_;
    if (plan_.is_narrow) return launch_narrow_gather(problem_, plan_, grid, call);
    launch(call, gather_kernel_for<Arithmetic>(plan_.tile_n), grid, problem_, plan_.stages, schedule_,
           plan_.releases_early);
  });
}

void schedule_cuda(const GatherProblem& problem, int32_t* words, Call& call) {
  const bool is_used = call.gpu().image.arch >= kTensorArch;
  if (!call.start(is_used ? "offsets of each tile" : "nothing") || !is_used) return;
  TileSchedule schedule;
  point_into(words, kMaxStreamKTiles, schedule);
  const unsigned masks = allows_stream_k(problem.m, problem.volume) ? ceil_div(problem.m, kGatherTileM) : 0;
  PdlChain chain;
  prepare<Half>(problem, schedule, {{}, {}, masks, kScheduleCounters}, chain, call);
}

}  // namespace fatops::detail::convolution
