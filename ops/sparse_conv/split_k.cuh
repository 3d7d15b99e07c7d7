// Split-K for the gather: sharing a tile's offsets among several blocks.
//
// In one scan a few tiles have all the offsets and most have few, and a coarse level has fewer tiles than the GPU has
// multiprocessors. Either way the longest tile would set the time. So tiles with more than an even share of the work
// are split into slices, and the block that ends last adds up the slices' partial sums, always in the same order.
#pragma once

#include "core/cuda/block_sum.cuh"
#include "sparse_conv/kernels.cuh"
#include "sparse_conv/tensor_gemm.cuh"

namespace fatops::detail::convolution {

// Slice `index` of the `count` that a tile has.
struct TileSlice {
  int tile;  // Negative for an extra block that is not needed.
  int index;
  int count;
  int first_slot;  // Of the tile's slices in `SplitK::partials`.

  static __device__ __forceinline__ TileSlice whole(int tile) { return {tile, 0, 1, 0}; }

  // This slice's share of a tile's offsets, a bit for each. For the whole warp: each lane decides on one offset.
  __device__ __forceinline__ unsigned share_of(unsigned offsets) const {
    const int rank = __popc(offsets & lanes_before()) * count, all = __popc(offsets);
    return count == 1 ? offsets : offsets & __ballot_sync(kWholeWarp, within(rank - index * all, all));
  }
};

// What splitting takes, of one tile or of several. Both counts fit 16 bits, so one scan of `packed()` sums both.
struct SplitCost {
  uint32_t extra_slices;
  uint32_t slots;

  // A tile of `offsets` in slices of at most `longest`.
  static __device__ __forceinline__ SplitCost of_tile(int offsets, int longest) {
    const auto extra = static_cast<uint32_t>(max(offsets - 1, 0) / longest);
    return {extra, extra > 0 ? extra + 1 : 0};
  }
  static __device__ __forceinline__ SplitCost unpacked(uint32_t word) { return {word & 0xffff, word >> 16}; }
  __device__ __forceinline__ uint32_t packed() const { return extra_slices | slots << 16; }
};

// Every block works out the same split of all the tiles, and keeps its own slice. Lives in shared memory.
class SliceFinder {
  static constexpr int kTilesPerThread = 4;  // Their counts are the bytes of one word.
  static_assert(kMaxSplitKTiles == kTilesPerThread * kTensorThreads);

 public:
  // For the whole block. `extra` numbers the blocks for later slices. If it is negative, this finds the first of
  // `tile`.
  __device__ __forceinline__ TileSlice find(const SplitK& split, int extra, int tile) {
    const int first_tile = kTilesPerThread * block_thread();
    const uint32_t counts =
        first_tile < split.tiles ? __ldcg(reinterpret_cast<const uint32_t*>(split.offset_counts) + threadIdx.x) : 0;
    const auto offsets_of = [&](int index) {
      return min(static_cast<int>(counts >> 8 * index & 0xff), kOffsetsPerPass);
    };
    if (block_thread() == 0) found_.tile = -1;
    if (block_thread() < kWarpSize) histogram_[block_thread()] = 0;
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kTilesPerThread; ++index) {
      if (offsets_of(index) > 0) atomicAdd(&histogram_[offsets_of(index) - 1], 1);
    }
    __syncthreads();
    const int longest = longest_slice(split.plan);
    SplitCost costs[kTilesPerThread];
    uint32_t own = 0;
#pragma unroll
    for (int index = 0; index < kTilesPerThread; ++index) {
      costs[index] = SplitCost::of_tile(offsets_of(index), longest);
      own += costs[index].packed();
    }
    SplitCost before = SplitCost::unpacked(scan_.of(own).before);
#pragma unroll
    for (int index = 0; index < kTilesPerThread; ++index) {
      const int later = extra - static_cast<int>(before.extra_slices);
      const auto later_slices = static_cast<int>(costs[index].extra_slices);
      if (extra < 0 ? first_tile + index == tile : within(later, later_slices))
        found_ = {first_tile + index, extra < 0 ? 0 : 1 + later, 1 + later_slices, static_cast<int>(before.slots)};
      before = {before.extra_slices + costs[index].extra_slices, before.slots + costs[index].slots};
    }
    __syncthreads();
    return found_.tile < 0 ? TileSlice::whole(-1) : found_;
  }

  __device__ __forceinline__ const TileSlice& found() const { return found_; }

 private:
  // For the whole warp, whose lanes each try their own number. Slices are no shorter than an even share of the offsets,
  // so there is an extra block for each later one, and long enough for their partial sums to fit.
  __device__ __forceinline__ int longest_slice(const SplitKPlan& plan) const {
    const int length = warp_lane();
    int longer = histogram_[length];  // The tiles with more than `length` offsets.
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int further = __shfl_down_sync(kWholeWarp, longer, distance);
      if (length + distance < kWarpSize) longer += further;
    }
    int total = longer, slots = longer;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) total += __shfl_xor_sync(kWholeWarp, total, distance);
    FATOPS_KEEP_LOOP
    for (int slice = 1; slice * plan.min_offsets < kWarpSize; ++slice) {
      const int with_this_slice = __shfl_sync(kWholeWarp, longer, slice * length % kWarpSize);
      if (slice * length < kWarpSize) slots += with_this_slice;
    }
    const unsigned suits = __ballot_sync(
        kWholeWarp, length >= plan.min_offsets && length * plan.extra_slices >= total && slots <= plan.slots);
    return suits != 0 ? __ffs(static_cast<int>(suits)) - 1 : kOffsetsPerPass;
  }

  int histogram_[kOffsetsPerPass];  // The tiles with 1, 2, ... offsets.
  BlockSum<kTensorThreads> scan_;
  TileSlice found_;
};

// For the whole block, which has tile `tile_n` of `tiles_n`. Returns true in the last of a tile's slices to get here,
// whose `accumulators` are then the tile's.
template <int Count>
__device__ __forceinline__ bool reduce_slices(const SplitK& split, const TileSlice slice, unsigned tile_n,
                                              unsigned tiles_n, float (&accumulators)[Count]) {
  const auto slot = [&](int index) {
    return split.partials +
           (((slice.first_slot + index) * tiles_n + tile_n) * (Count / 4) * kTensorThreads + threadIdx.x);
  };
#pragma unroll
  for (int at = 0; at < Count; at += 4) {
    __stcg(slot(slice.index) + at / 4 * kTensorThreads,
           make_float4(accumulators[at], accumulators[at + 1], accumulators[at + 2], accumulators[at + 3]));
  }
  __syncthreads();
  bool is_last = false;
  if (block_thread() == 0) {
    unsigned* arrivals = split.arrivals + (slice.first_slot * tiles_n + tile_n);
    __threadfence();
    is_last = atomicAdd(arrivals, 1) + 1 == static_cast<unsigned>(slice.count);
    __threadfence();
    if (is_last) *arrivals = 0;
  }
  if (__syncthreads_or(is_last) == 0) return false;
#pragma unroll
  for (float& sum : accumulators) sum = 0;
#pragma unroll 1
  for (int index = 0; index < slice.count; ++index) {
#pragma unroll
    for (int at = 0; at < Count; at += 4) {
      const float4 four = __ldcg(slot(index) + at / 4 * kTensorThreads);
      accumulators[at] += four.x;
      accumulators[at + 1] += four.y;
      accumulators[at + 2] += four.z;
      accumulators[at + 3] += four.w;
    }
  }
  return true;
}

}  // namespace fatops::detail::convolution
