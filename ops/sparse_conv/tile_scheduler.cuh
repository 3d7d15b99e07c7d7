// Which tiles a block of the gather takes. Blocks are persistent, and a worker is a block's number among those that
// have the same columns. A tile's work goes with the offsets that its rows have, which only the GPU knows: in a scan
// most tiles have 1 to 3, and a few, which sort last, have all 27.
//
//   fixed     The workers take the tiles from the last, in turns that run forward and backward. It needs no workspace.
//   queue     After three such turns, each takes the next tile that is free. This suits many tiles.
//   stream-K  The offsets of all tiles, end to end, are cut into equal ranges. This suits few tiles with a long K.
//
//                 tile     | 0 | 1 | 2  |   3    |        4        |
//                 worker   |      0      |    1    |   2    |  3   |
//
//             Here worker 1 owns tile 4, since it has its first slice. Workers 2 and 3 leave their sums in the
//             workspace, and the owner adds them to its own, always in the same order.
#pragma once

#include "core/cuda/barrier_ptx.cuh"
#include "core/cuda/block_sum.cuh"
#include "sparse_conv/kernels.cuh"
#include "sparse_conv/tensor_gemm.cuh"

namespace fatops::detail::convolution {

// Threads that multiply come first in a block, and then those that load.
constexpr int kProducerThreads = kGatherThreads - kTensorThreads;

// The words of `TileSchedule::counters` that a plan uses.
constexpr int64_t counters_of(const SchedulePlan& plan, int tiles_n) {
  const int flags = plan.kind == Scheduling::stream_k ? plan.workers * kTensorWarps : 0;
  return plan.kind == Scheduling::fixed ? 0 : int64_t{tiles_n} * (1 + flags);
}

// Lives in shared memory.
class TileScheduler {
  static constexpr int kTilesPerThread = kMaxStreamKTiles / kGatherThreads;
  static_assert(kTilesPerThread * kGatherThreads == kMaxStreamKTiles);

 public:
  // For the whole block, and it ends with a barrier.
  __device__ __forceinline__ void start(const TileSchedule& schedule, unsigned tiles_n) {
    if (block_thread() == 0) {
      tiles_n_ = tiles_n;
      tile_n_ = blockIdx.x % tiles_n;
      worker_ = static_cast<int>(blockIdx.x / tiles_n);
      cuts_[0] = cuts_[1] = {schedule.plan.tiles, 0};
    }
    if (schedule.plan.kind == Scheduling::stream_k) find_range(schedule);
    __syncthreads();
  }

  // What `tile_of` needs for one of this block's turns. For one thread, and not past the first turn that has no tile.
  __device__ __forceinline__ unsigned draw(const TileSchedule& schedule) const {
    const SchedulePlan& plan = schedule.plan;
    if (plan.kind != Scheduling::queue) return 0;
    // Each worker draws one blank, and the last ticket sets the counter back to 0.
    return atomicInc(schedule.counters + tile_n_, plan.tiles - (kFixedTurns - 1) * plan.workers - 1);
  }

  // Negative if there is none. The turns before `kFixedTurns` need no ticket.
  __device__ __forceinline__ int tile_of(const SchedulePlan& plan, int turn, unsigned ticket = 0) const {
    if (plan.kind == Scheduling::stream_k) {
      const int tile = cuts_[0].tile + turn;
      return tile < cuts_[1].tile + min(cuts_[1].rank, 1) ? tile : -1;
    }
    const int taken =
        plan.kind == Scheduling::queue && turn >= kFixedTurns
            ? kFixedTurns * plan.workers + static_cast<int>(min(ticket, static_cast<unsigned>(plan.tiles)))
            : turn * plan.workers + (turn % 2 == 0 ? worker_ : plan.workers - 1 - worker_);
    return plan.tiles - 1 - taken;
  }

  // This block's share of a tile's offsets, a bit for each. For the whole warp: each lane decides on one offset.
  __device__ __forceinline__ unsigned share_of(int tile, unsigned offsets) const {
    const int rank = __popc(offsets & lanes_before());
    const bool is_foreign =
        (tile == cuts_[0].tile && rank < cuts_[0].rank) || (tile == cuts_[1].tile && rank >= cuts_[1].rank);
    return offsets & ~__ballot_sync(kWholeWarp, is_foreign);
  }

  // For a whole consumer warp, which meets only the same warp of other blocks. Returns true if `sums` then are those
  // of the whole tile, and false if another block will finish it.
  template <int Count>
  __device__ __forceinline__ bool reduce(const TileSchedule& schedule, int tile, float (&sums)[Count]) const {
    constexpr int kQuads = Count / 4;
    constexpr unsigned kMoreFollow = 1, kLastSlice = 2;
    const bool is_later_slice = tile == cuts_[0].tile && cuts_[0].rank > 0, has_more = tile == cuts_[1].tile;
    if (!is_later_slice && !has_more) return true;
    const int workers = schedule.plan.workers, first_slot = static_cast<int>(tile_n_) * workers;
    const auto flag = [&](int worker) {
      return schedule.counters + (tiles_n_ + (first_slot + worker) * kTensorWarps + block_warp());
    };
    const auto for_each_quad = [&](int worker, const auto& body) {
      float4* slot = schedule.partials + (int64_t{first_slot + worker} * kQuads * kTensorThreads + threadIdx.x);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) body(slot + quad * kTensorThreads, sums + 4 * quad);
    };
    if (is_later_slice) {
      for_each_quad(worker_, [](float4* to, const float* own) { *to = make_float4(own[0], own[1], own[2], own[3]); });
      __syncwarp();
      if (warp_lane() == 0) ptx::raise_flag(flag(worker_), has_more ? kMoreFollow : kLastSlice);
      return false;
    }
    unsigned state = kMoreFollow;
#pragma unroll 1
    for (int worker = worker_ + 1; state == kMoreFollow && worker < workers; ++worker) {
      state = ptx::wait_for_flag(flag(worker));
      __syncwarp();
      if (warp_lane() == 0) *flag(worker) = 0;
      for_each_quad(worker, [](const float4* from, float* own) {
        const float4 four = __ldcg(from);
        own[0] += four.x;
        own[1] += four.y;
        own[2] += four.z;
        own[3] += four.w;
      });
    }
    return true;
  }

 private:
  // A range starts at the offset of this rank among those that the tile has.
  struct Cut {
    int tile;
    int rank;
  };

  // Every block works out the same ranges. They are handed out from the last in the order in which blocks start, and a
  // later slice is the first thing in its range. So an owner waits only for blocks that are running and wait for none.
  __device__ __forceinline__ void find_range(const TileSchedule& schedule) {
    const SchedulePlan& plan = schedule.plan;
    if (!schedule.is_ready) pdl_wait();
    const int first_tile = kTilesPerThread * block_thread();
    uint32_t masks[kTilesPerThread];
#pragma unroll
    for (int index = 0; index < kTilesPerThread; ++index)
      masks[index] = first_tile + index < plan.tiles ? __ldcg(schedule.masks + first_tile + index) : 0;
    if (block_thread() == 0) {
      const auto last = static_cast<unsigned>(plan.workers - 1);
      worker_ = static_cast<int>(last - min(atomicInc(schedule.counters + tile_n_, last), last));
    }
    const auto cost_of = [&](int index) {
      return first_tile + index < plan.tiles ? plan.tile_cost + __popc(masks[index]) * plan.offset_cost : 0;
    };
    int own = 0;
#pragma unroll
    for (int index = 0; index < kTilesPerThread; ++index) own += cost_of(index);
    const auto sums = scan_.of(own);
    __syncthreads();
    const int share = max(ceil_div(static_cast<int>(sums.total), plan.workers), plan.min_share);
    FATOPS_KEEP_LOOP
    for (int end = 0; end < 2; ++end) {
      int position = (worker_ + end) * share - static_cast<int>(sums.before), index = 0;
      if (!within(position, own)) continue;
      uint32_t mask = masks[0];
#pragma unroll
      for (int next = 1; next < kTilesPerThread; ++next) {
        if (index + 1 < next || position < cost_of(next - 1)) continue;
        position -= cost_of(next - 1);
        index = next;
        mask = masks[next];
      }
      cuts_[end] = cut_near(plan, first_tile + index, __popc(mask), position);
    }
  }

  // `position` counts from the tile's start. A slice that would be too short goes with the rest of its tile.
  static __device__ __forceinline__ Cut cut_near(const SchedulePlan& plan, int tile, int offsets, int position) {
    const int rank = (position + (plan.offset_cost - plan.tile_cost) / 2) / plan.offset_cost;
    if (min(rank, offsets - rank) >= plan.min_offsets) return {tile, rank};
    return {2 * position < plan.tile_cost + offsets * plan.offset_cost ? tile : tile + 1, 0};
  }

  unsigned tiles_n_;
  unsigned tile_n_;
  int worker_;
  Cut cuts_[2];  // The ends of this block's range. Without stream-K, both lie past the last tile.
  BlockSum<kGatherThreads> scan_;
};

}  // namespace fatops::detail::convolution
