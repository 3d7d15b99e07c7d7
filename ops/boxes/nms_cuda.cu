// Greedy NMS, finished on the GPU.
//
// The ranked boxes are settled a band at a time, so the memory does not grow with the square of their number. One
// kernel tests a band against the boxes that earlier bands kept, and against itself into a mask with a bit for each
// pair. A second settles the band from that mask.
#include "boxes/problem.h"
#include "boxes/tuning.h"
#include "core/cuda/launch.cuh"

namespace fatops::detail::boxes {
namespace {

constexpr int kChunkWords = kChunk / kWarpSize;
static_assert(kBand % kChunk == 0 && kChunk % kTileRows == 0 && kChunkWords <= kWarpSize);

// The verdicts on 32 boxes are one word, with this flag above it. So one load tells that they are in, and what they
// are.
using Verdicts = unsigned long long;
constexpr Verdicts kSettled = 1ULL << kWarpSize;

struct Progress {
  unsigned next_chunk;
  int kept_before;
};

struct State {
  Verdicts* verdicts;      // A bit for each rank that is kept.
  uint8_t* is_suppressed;  // By an earlier band.
  Progress* bands;
  uint32_t* mask;  // [better box / 32, worse box], both within the band.
  int pitch;
};

// Ranks the boxes by counting the better ones, which at a detector's sizes takes less time than a sort's launches.
__global__ void __launch_bounds__(kThreads) rank_kernel(const Suppression problem, const State state) {
  pdl_launch_dependents();
  int index = static_cast<int>(global_thread()), rank = index;
  if (problem.scores != nullptr) {
    const int first = index / kWarpSize * kRankedPerWarp;
    uint64_t keys[kRankedPerWarp];
    int better[kRankedPerWarp] = {};
#pragma unroll
    for (int own = 0; own < kRankedPerWarp; ++own) keys[own] = problem.key(min(first + own, problem.count - 1));
#pragma unroll 8
    for (int other = warp_lane(); other < problem.count; other += kWarpSize) {
      const uint64_t key = problem.key(other);
#pragma unroll
      for (int own = 0; own < kRankedPerWarp; ++own) better[own] += key < keys[own] ? 1 : 0;
    }
#pragma unroll
    for (int own = 0; own < kRankedPerWarp; ++own) {
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) better[own] += __shfl_xor_sync(kWholeWarp, better[own], step);
      if (warp_lane() == own) rank = better[own];
    }
    index = warp_lane() < kRankedPerWarp ? first + warp_lane() : problem.count;
  }
  if (index >= problem.count) return;
  problem.place(index, rank);
  problem.keep[index] = -1;
  state.is_suppressed[index] = 0;
  if (index % kWarpSize == 0) state.verdicts[index / kWarpSize] = 0;
  if (index % kBand == 0) state.bands[index / kBand] = {};
}

// A block tests 32 better boxes against a tile of the band. Few pairs have bounds that meet, and those are scattered.
// So they are queued, and the exact test runs in full warps.
__global__ void __launch_bounds__(kTileRows)
    overlap_kernel(const Suppression problem, const State state, int band, unsigned tiles) {
  __shared__ Bounds better_bounds[kWarpSize];
  __shared__ uint16_t queue[kTileRows * kWarpSize];
  __shared__ uint32_t suppressors[kTileRows];
  __shared__ int queued;
  const int word = static_cast<int>(blockIdx.x / tiles), first_better = word * kWarpSize;
  const int first_worse = band + static_cast<int>(blockIdx.x % tiles) * kTileRows, worse = first_worse + block_thread();
  pdl_wait();
  pdl_launch_dependents();
  if (first_better >= first_worse + kTileRows) return;
  uint32_t candidates = first_better < band ? static_cast<uint32_t>(state.verdicts[word]) : ~0U;
  if (candidates == 0) return;

  const Bounds own = worse < problem.count ? problem.bounds[worse] : Bounds::none();
  if (block_warp() == 0)
    better_bounds[warp_lane()] = problem.bounds[min(first_better + warp_lane(), problem.count - 1)];
  suppressors[threadIdx.x] = 0;
  if (threadIdx.x == 0) queued = 0;
  __syncthreads();
  uint32_t near = 0;
#pragma unroll
  for (int bit = 0; bit < kWarpSize; ++bit) {
    const Bounds other = better_bounds[bit];
    if (own.meets(other)) near |= 1U << bit;
  }
  candidates &= near;
  if (worse - first_better < kWarpSize) candidates &= (1U << max(worse - first_better, 0)) - 1;
  if (candidates != 0) {
    for (int at = atomicAdd(&queued, __popc(candidates)); candidates != 0; candidates &= candidates - 1) {
      queue[at++] = block_thread() * kWarpSize + __ffs(static_cast<int>(candidates)) - 1;
    }
  }
  __syncthreads();
  FATOPS_KEEP_LOOP
  for (int at = block_thread(); at < queued; at += kTileRows) {
    const int row = queue[at] / kWarpSize, bit = queue[at] % kWarpSize;
    if (problem.suppresses(first_better + bit, first_worse + row)) atomicOr(&suppressors[row], 1U << bit);
  }
  __syncthreads();
  if (worse >= problem.count) return;
  if (first_better >= band) {
    state.mask[(first_better - band) / kWarpSize * state.pitch + worse - band] = suppressors[threadIdx.x];
  } else if (suppressors[threadIdx.x] != 0) {
    state.is_suppressed[worse] = 1;
  }
}

// One box's row of the mask, over one chunk of better boxes.
struct MaskRow {
  uint32_t words[kChunkWords];

  __device__ __forceinline__ MaskRow(const State& state, int chunk, int row, int available) {
#pragma unroll
    for (int word = 0; word < kChunkWords; ++word) {
      words[word] = word < available ? state.mask[(chunk * kChunkWords + word) * state.pitch + row] : 0;
    }
  }

  __device__ __forceinline__ bool meets(const uint32_t* kept) const {
    uint32_t both = 0;
#pragma unroll
    for (int word = 0; word < kChunkWords; ++word) both |= words[word] & kept[word];
    return both != 0;
  }
};

__device__ __forceinline__ int count_kept(const uint32_t* kept, int words) {
  int count = 0;
#pragma unroll
  for (int word = 0; word < kChunkWords; ++word) count += word < words ? __popc(kept[word]) : 0;
  return count;
}

// A block settles a chunk of the band. It takes the verdicts on the chunks before it as they appear. Chunks are handed
// out by a counter, so a block waits only for blocks that are running.
__global__ void __launch_bounds__(kChunk) settle_kernel(const Suppression problem, const State state, int band) {
  alignas(16) __shared__ uint32_t kept[2][kChunkWords];
  __shared__ int shared_chunk;
  pdl_wait();
  pdl_launch_dependents();
  Progress* progress = state.bands + band / kBand;
  if (threadIdx.x == 0) shared_chunk = static_cast<int>(atomicAdd(&progress->next_chunk, 1));
  int kept_before = progress->kept_before;
  __syncthreads();
  const int chunk = shared_chunk, row = chunk * kChunk + block_thread(), rank = band + row;
  const bool exists = rank < problem.count;
  const int index = exists ? problem.indices[rank] : 0;
  bool may_stay = exists && state.is_suppressed[rank] == 0;
  const MaskRow within_chunk(state, chunk, row, exists ? block_warp() + 1 : 0);
  volatile Verdicts* verdicts = state.verdicts + band / kWarpSize;

  int turn = 0;
  FATOPS_KEEP_LOOP
  for (int earlier = 0; earlier < chunk; ++earlier, turn ^= 1) {
    const MaskRow against(state, earlier, row, may_stay ? kChunkWords : 0);
    if (threadIdx.x < kChunkWords) {
      Verdicts word = 0;
      while (word < kSettled) word = verdicts[earlier * kChunkWords + block_thread()];
      kept[turn][threadIdx.x] = static_cast<uint32_t>(word);
    }
    __syncthreads();
    may_stay = may_stay && !against.meets(kept[turn]);
    kept_before += count_kept(kept[turn], kChunkWords);
  }

  // A box stays if no better one that overlaps it stays. Applying that rule to all at once is right for ever longer
  // chains of overlaps, and its only fixed point is the greedy answer. Real chains are a few boxes long.
  bool stays = may_stay;
  uint32_t own_word = 0;
  for (bool has_changed = true;; turn ^= 1) {
    own_word = __ballot_sync(kWholeWarp, stays);
    if (warp_lane() == 0) kept[turn][block_warp()] = own_word;
    if (__syncthreads_or(has_changed) == 0) break;
    const bool stayed = stays;
    stays = may_stay && !within_chunk.meets(kept[turn]);
    has_changed = stays != stayed;
  }

  if (exists && warp_lane() == 0) verdicts[row / kWarpSize] = kSettled | own_word;
  const int position = kept_before + count_kept(kept[turn], block_warp()) + __popc(own_word & lanes_before());
  if (stays) problem.keep[position] = index;
  const int total = position + (stays ? 1 : 0);
  if (rank == problem.count - 1) {
    *problem.kept_count = total;
  } else if (exists && row == kBand - 1) {
    progress[1].kept_before = total;
  }
}

}  // namespace

void suppress_cuda(const Suppression& problem, Call& call) {
  const int count = problem.count, pitch = round_up(lesser(count, kBand), kWarpSize);
  const State state{call.scratch<Verdicts>(ceil_div(count, kWarpSize)), call.scratch<uint8_t>(count),
                    call.scratch<Progress>(ceil_div(count, kBand)), call.scratch<uint32_t>(pitch / kWarpSize * pitch),
                    pitch};
  if (!call.start("bands")) return;
  if (count == 0) return fill_bytes(call, problem.kept_count, 0, sizeof(int64_t));
  const int ranking_threads = problem.scores != nullptr ? ceil_div(count, kRankedPerWarp) * kWarpSize : count;
  launch(call, rank_kernel, grid_for(ranking_threads, kThreads), problem, state);
  for (int band = 0; band < count; band += kBand) {
    const int size = lesser(count - band, kBand), tiles = ceil_div(size, kTileRows);
    const Grid pairs{int64_t{ceil_div(band + size, kWarpSize)} * tiles, kTileRows};
    launch(call, overlap_kernel, pairs.with_pdl(), problem, state, band, tiles);
    launch(call, settle_kernel, grid_for(size, kChunk).with_pdl(), problem, state, band);
  }
}

}  // namespace fatops::detail::boxes
