// The forward pass and the features' gradient as an implicit GEMM on the tensor cores of sm_80 and later.
//
// A block owns a tile of rows that have similar neighbours. Its K is the 16-byte chunks of all the offsets that some
// row of the tile has, end to end. So a stage holds two offsets of 32 channels, eight of 3, or two thirds of one of 96,
// and no width is padded by more than a chunk.
#include "core/layout.h"
#include "sparse_conv/tensor_epilogue.cuh"

namespace fatops::detail::convolution {

// Keeps a value in a register. The compiler would rather work it out again from the thread's number at each use.
__device__ __forceinline__ int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ const uint4* pinned(const uint4* address) {
  const auto halves = bit_cast<int2>(address);
  return bit_cast<const uint4*>(make_int2(pinned(halves.x), pinned(halves.y)));
}

// One thread's share of a stage's copies: the same chunk of four rows of A, and of every 32nd column of B. The mainloop
// spends most of its instructions here, so all that can be is worked out beforehand.
template <typename Mma, int N>
class GatherLoader {
  using T = typename Mma::T;

 public:
  __device__ GatherLoader(const GatherProblem& problem, TileTable<N>& table, int first_column, int first_offset,
                          const TileSlice& slice)
      : problem_(problem),
        table_(table),
        chunks_per_offset_(problem.k / kPerVector<T>),
        line_(pinned(static_cast<int>(threadIdx.x / kLineChunks))),
        chunk_(static_cast<int>(threadIdx.x % kLineChunks)),
        a_place_(pinned(Mma::chunk_at(4 * line_, chunk_))),
        b_place_(pinned(Mma::chunk_at(kGatherTileM + line_, chunk_))),
        columns_(pinned(problem.n - first_column - column_of_line<T>(line_))),
        b_(pinned(static_cast<const uint4*>(problem.b) +
                  (int64_t{first_offset + 1} * problem.n - columns_) * chunks_per_offset_)),
        own_offsets_(table.template offsets_of<Mma::kRowsTogether>(Mma::first_row())),
        offsets_(slice.share_of(table.template offsets_of<kGatherTileM>(0))) {}

  __device__ int steps() const { return ceil_div(__popc(offsets_) * chunks_per_offset_, kLineChunks); }

  __device__ __forceinline__ bool operator()(char* stage) {
    FATOPS_KEEP_LOOP
    for (; chunk_ >= chunks_per_offset_; chunk_ -= chunks_per_offset_) offsets_ &= offsets_ - 1;
    const unsigned bit = offsets_ & -offsets_;
    const bool exists = bit != 0;
    const int offset = exists ? __popc(bit - 1) : 0;
    const int4 four = table_.neighbors(offset)[line_];
    const uint4* b = row_at(b_ + chunk_, offset * problem_.n, kChunkBytes * chunks_per_offset_);
#pragma unroll
    for (int column = 0; column < N; column += kLinesAtOnce) {
      ptx::copy_async_or_clear(stage + b_place_ + column * kLineBytes,
                               row_at(b, column, kChunkBytes * chunks_per_offset_), exists && column < columns_);
    }
    const int neighbors[] = {four.x, four.y, four.z, four.w};
    const uint4* a = static_cast<const uint4*>(problem_.a.data) + chunk_;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      // The first line is a multiple of 4, so the others' places differ from its own in these bits.
      ptx::copy_async_or_clear(stage + (a_place_ ^ Mma::chunk_at(index, 0)),
                               row_at(a, neighbors[index], problem_.a.pitch * int{sizeof(T)}),
                               exists && within(neighbors[index], problem_.a_rows));
    }
    chunk_ += kLineChunks;
    return __any_sync(kWholeWarp, (own_offsets_ & bit) != 0) != 0;
  }

 private:
  const GatherProblem& problem_;
  TileTable<N>& table_;
  int chunks_per_offset_;
  int line_;
  int chunk_;
  int a_place_;  // In a stage, of this thread's first chunk of each operand.
  int b_place_;
  int columns_;  // Of B, from this thread's first on.
  const uint4* b_;
  unsigned own_offsets_;  // Those of the rows that multiply together with this warp's.
  unsigned offsets_;      // Those that remain, from the one that `chunk_` counts in.
};

// With two stages a fourth block of the narrowest tile fits in shared memory, and `wgmma` leaves it the registers.
template <typename Arithmetic, int N>
constexpr int kBlocksPerSm =
    N == 32 && ptx::kHasWgmma && kSuitsWgmma<Arithmetic, Major::k> ? 4 : tuning::gather_blocks_per_sm(N);

// Here `problem.b` is [volume, n, k], and `k` is whole chunks.
template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kTensorThreads, (kBlocksPerSm<Arithmetic, N>))
    tensor_gather_kernel(const GatherProblem problem, const int stages, const SplitK split, const bool releases_early) {
  if constexpr (kInThisImage<N>) {
    using Mma = TileMma<Arithmetic, kGatherTileM, N, Major::k>;
    const Mainloop<Mma> mainloop{stages};
    auto& table = mainloop.template table<TileTable<N>>();
    const unsigned tiles_n = ceil_div(problem.n, N);
    const auto first_column = static_cast<int>(blockIdx.x % tiles_n * N);
    // The extra slices come first, and then the tiles from the last, since rows with the most neighbours sort last.
    // That keeps long blocks out of the grid's tail.
    const auto item = static_cast<int>(blockIdx.x / tiles_n);
    const bool splits = split.plan.extra_slices > 0, is_extra = item < split.plan.extra_slices;
    int tile = split.tiles - 1 - (item - split.plan.extra_slices);
    const auto find_slice = [&] {
      if (!split.is_scheduled) pdl_wait();
      if (splits) tile = table.slices.find(split, is_extra ? item : -1, tile).tile;
    };
    if (is_extra) find_slice();
    if (tile < 0) return;
    const int row = own_row(problem, tile);
    if (block_thread() < N) {
      const AnyFloats& bias = problem.epilogue.bias;
      const int column = first_column + block_thread();
      table.bias[block_thread()] = bias && column < problem.n ? bias.load<float>(column) : 0;
    }
    if (warp_lane() < kSlabRows) table.rows[place_in_tile()] = row;

    Mma mma;
#pragma unroll 1
    for (int first_offset = 0; first_offset < problem.volume; first_offset += kOffsetsPerPass) {
      table.load(problem, row, first_offset);
      if (first_offset == 0 && !is_extra) find_slice();
      pdl_wait();
      if (releases_early) pdl_launch_dependents();
      if (first_offset == 0) TensorEpilogue<Mma, N>(problem, table, first_column).prefetch();
      // Read again where it is needed, the slice takes no registers from the mainloop.
      GatherLoader<Mma, N> loader(problem, table, first_column, first_offset,
                                  splits ? table.slices.found() : TileSlice::whole(0));
      mainloop.run(mma, loader.steps(), loader);
    }
    pdl_launch_dependents();
    if (splits && table.slices.found().count > 1 &&
        !reduce_slices(split, table.slices.found(), blockIdx.x % tiles_n, tiles_n, mma.accumulators))
      return;
    TensorEpilogue<Mma, N>(problem, table, first_column).run(mma.accumulators);
  }
}

namespace {

// A schedule is the tiles' offset counts, and then the arrival counters.
constexpr int kScheduleCountWords = kMaxSplitKTiles / 4;
constexpr int kScheduleCounters = kSparseConvScheduleSize - kScheduleCountWords;

void point_into_schedule(int32_t* schedule, SplitK& split) {
  split.offset_counts = reinterpret_cast<uint8_t*>(schedule);
  split.arrivals = reinterpret_cast<unsigned*>(schedule + kScheduleCountWords);
}

// All that comes before the GEMM, in one launch: for split-K a block for each tile, and then the packing. It does not
// let the GEMM start early: the first multiprocessors to come free would each take two of the longest tiles.
struct Preparation {
  Packing a;
  Packing b;
  unsigned tile_blocks = 0;
  unsigned counters = 0;  // To clear.
  unsigned a_blocks = 0;
};

template <typename T>
__global__ void __launch_bounds__(kTensorThreads)
    prepare_kernel(const GatherProblem problem, const SplitK split, const Preparation work) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    __shared__ unsigned present[kTensorWarps];
    if (const unsigned tile = blockIdx.x; tile < work.tile_blocks) {
      int found[kSlabRows];
      const unsigned offsets = load_slab(problem, own_row(problem, tile), warp_lane(), found);
      if (warp_lane() == 0) present[block_warp()] = offsets;
      __syncthreads();
      unsigned all = 0;
      for (const unsigned of_slab : present) all |= of_slab;
      if (block_thread() == 0) split.offset_counts[tile] = static_cast<uint8_t>(__popc(all));
      FATOPS_KEEP_LOOP
      for (auto index = static_cast<unsigned>(global_thread()); index < work.counters;
           index += work.tile_blocks * kTensorThreads)
        split.arrivals[index] = 0;
    } else if (const unsigned block = blockIdx.x - work.tile_blocks; block < work.a_blocks) {
      work.a.copy<T>(block * kTensorWarps + block_warp());
    } else {
      work.b.copy<T>((block - work.a_blocks) * kTensorWarps + block_warp());
    }
    pdl_wait();
  }
}

// With nothing to prepare, nothing is launched.
template <typename T>
void prepare(const GatherProblem& problem, const SplitK& split, Preparation work, PdlChain& chain, const Call& call) {
  work.tile_blocks = work.counters > 0 ? round_up(split.tiles, 4) : 0;
  work.a_blocks = ceil_div(work.a.warps<T>(), kTensorWarps);
  const int64_t blocks = ceil_div(work.b.warps<T>(), kTensorWarps) + work.tile_blocks + work.a_blocks;
  launch(call, prepare_kernel<T>, chain.next({blocks, kTensorThreads}), problem, split, work);
}

template <typename Arithmetic>
auto gather_kernel_for(int tile_n) {
  if constexpr (kSuitsWgmma<Arithmetic, Major::k>) {
    if (tile_n == 256) return tensor_gather_kernel<Arithmetic, 256>;
  }
  if constexpr (sizeof(Element<Arithmetic>) == 2) {
    if (tile_n == 96) return tensor_gather_kernel<Arithmetic, 96>;
  }
  return tile_n == 128  ? tensor_gather_kernel<Arithmetic, 128>
         : tile_n == 64 ? tensor_gather_kernel<Arithmetic, 64>
                        : tensor_gather_kernel<Arithmetic, 32>;
}

}  // namespace

TensorGather::TensorGather(const Problem& problem, const GatherPlan& plan, Call& call)
    : plan_(plan),
      problem_(problem.gather),
      split_k_{plan.tiles_m, plan.split_k},
      follows_layer_(problem.follows_layer) {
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
  if (plan.split_k.extra_slices == 0) return;
  const int64_t slots = int64_t{plan.split_k.slots} * plan.tiles_n;
  split_k_.partials = call.scratch<float4>(slots * kGatherTileM * plan.tile_n / 4);
  split_k_.is_scheduled = problem.schedule != nullptr && slots <= kScheduleCounters;
  point_into_schedule(split_k_.is_scheduled ? problem.schedule : call.scratch<int32_t>(kScheduleCountWords + slots),
                      split_k_);
}

void TensorGather::run(const Call& call, PdlChain& chain) const {
  with_arithmetic(plan_.math, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    const bool counts = plan_.split_k.extra_slices > 0 && !split_k_.is_scheduled;
    const auto counters = static_cast<unsigned>(counts ? plan_.split_k.slots * plan_.tiles_n : 0);
    prepare<Element<Arithmetic>>(problem_, split_k_, {a_, b_, 0, counters}, chain, call);
    const int64_t blocks = int64_t{plan_.tiles_m + plan_.split_k.extra_slices} * plan_.tiles_n;
    const Grid grid = chain.next({blocks, kTensorThreads, static_cast<size_t>(plan_.shared_bytes)});
    launch(call, gather_kernel_for<Arithmetic>(plan_.tile_n), grid.with_pdl(grid.uses_pdl || follows_layer_), problem_,
           plan_.stages, split_k_, plan_.releases_early);
  });
}

void schedule_cuda(const GatherProblem& problem, int32_t* schedule, Call& call) {
  SplitK split{ceil_div(problem.m, kGatherTileM)};
  const bool may_split = call.gpu().image.arch >= kTensorArch && allows_split_k(split.tiles, problem.volume);
  if (!call.start(may_split ? "offsets of each tile" : "nothing") || !may_split) return;
  point_into_schedule(schedule, split);
  PdlChain chain;
  prepare<Half>(problem, split, {{}, {}, 0, kScheduleCounters}, chain, call);
}

}  // namespace fatops::detail::convolution
