// Sharing a tile's offsets among several blocks.
//
// In one scan a few tiles have all the offsets and most have few, and a coarse level has fewer tiles than the GPU has
// multiprocessors. Either way the longest tile would set the time. So tiles with more than an even share of the work
// are cut into parts, and the block that ends last adds up the parts' sums, always in the same order.
#pragma once

#include "core/cuda/block_sum.cuh"
#include "sparse_conv/tensor_products.cuh"

namespace fatops::detail::convolution {

struct TileParts {
  static constexpr int kMostTiles = 4 * kTensorThreads;

  int tiles;
  int spare = 0;           // The parts that there is room for, beyond one for each tile. With none, no tile is cut.
  int fewest_offsets = 0;  // That are worth a part.
  uint8_t* offset_counts = nullptr;  // [tiles, rounded up to 4]
  unsigned* arrivals = nullptr;      // [tiles, blocks across]
  float4* sums = nullptr;            // [the parts of cut tiles, blocks across, a block's sums]
};

struct TilePart {
  int tile;  // Negative for a spare block that is not needed.
  int index = 0;
  int count = 1;
  int first_slot = 0;  // Of the tile's parts in `TileParts::sums`.

  // This part's share of a tile's offsets. For the whole warp.
  __device__ __forceinline__ unsigned share_of(unsigned offsets) const {
    const int rank = __popc(offsets & lanes_before()) * count, all = __popc(offsets);
    return count == 1 ? offsets : offsets & __ballot_sync(kWholeWarp, within(rank - index * all, all));
  }
};

// Lives in shared memory.
class PartFinder {
 public:
  // For the whole block. `spare` numbers the blocks for later parts. If it is negative, this finds the first of `tile`.
  __device__ __forceinline__ TilePart find(const TileParts& parts, int spare, int tile) {
    const int first_tile = 4 * block_thread();
    const uint32_t counts =
        first_tile < parts.tiles ? __ldcg(reinterpret_cast<const uint32_t*>(parts.offset_counts) + threadIdx.x) : 0;
    const auto count_of = [&](int index) { return static_cast<int>(counts >> 8 * index & 0xff); };
    if (block_thread() == 0) found_[0] = -1;
    const auto total = static_cast<int>(sums_[0].of(count_of(0) + count_of(1) + count_of(2) + count_of(3)).total);
    // A tile has fewer later parts than its offsets over this, so there is a spare block for each.
    const int most = max(ceil_div(total, parts.spare), parts.fewest_offsets);
    int later[4];
    uint32_t own = 0;  // Later parts, and in the high half the tiles that are cut.
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      later[index] = max(count_of(index) - 1, 0) / most;
      own += later[index] + (later[index] > 0 ? 1 << 16 : 0);
    }
    const uint32_t before = sums_[1].of(own).before;
    auto spares = static_cast<int>(before & 0xffff), slots = static_cast<int>(spares + (before >> 16));
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (spare < 0 ? first_tile + index == tile : within(spare - spares, later[index])) {
        found_[0] = first_tile + index;
        found_[1] = spare < 0 ? 0 : 1 + spare - spares;
        found_[2] = 1 + later[index];
        found_[3] = slots;
      }
      spares += later[index];
      slots += later[index] + (later[index] > 0 ? 1 : 0);
    }
    __syncthreads();
    return found_[0] < 0 ? TilePart{-1} : found();
  }

  __device__ __forceinline__ TilePart found() const { return {found_[0], found_[1], found_[2], found_[3]}; }

 private:
  BlockSum<kTensorThreads> sums_[2];
  int found_[4];
};

// For the whole block, which is at `across` of `blocks_across`. Returns true in the last of a tile's parts to get here,
// whose `sums` are then the tile's.
template <int Count>
__device__ __forceinline__ bool merge_parts(const TileParts& parts, const TilePart& part, unsigned across,
                                            unsigned blocks_across, float (&sums)[Count]) {
  const auto slot = [&](int index) {
    return parts.sums +
           (((part.first_slot + index) * blocks_across + across) * (Count / 4) * kTensorThreads + threadIdx.x);
  };
#pragma unroll
  for (int at = 0; at < Count; at += 4)
    __stcg(slot(part.index) + at / 4 * kTensorThreads, make_float4(sums[at], sums[at + 1], sums[at + 2], sums[at + 3]));
  __syncthreads();
  bool is_last = false;
  if (block_thread() == 0) {
    __threadfence();
    is_last =
        atomicAdd(parts.arrivals + (part.tile * blocks_across + across), 1) + 1 == static_cast<unsigned>(part.count);
    __threadfence();
  }
  if (__syncthreads_or(is_last) == 0) return false;
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int index = 0; index < part.count; ++index) {
#pragma unroll
    for (int at = 0; at < Count; at += 4) {
      const float4 four = __ldcg(slot(index) + at / 4 * kTensorThreads);
      sums[at] += four.x;
      sums[at + 1] += four.y;
      sums[at + 2] += four.z;
      sums[at + 3] += four.w;
    }
  }
  return true;
}

}  // namespace fatops::detail::convolution
