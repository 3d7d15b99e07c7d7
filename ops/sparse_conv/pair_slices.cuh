// Split-K for the weight's gradient: a block sums one tile over one slice of an offset's pair list.
//
// A list with s slices is dealt out in turns of 32 pairs, and slice i gets turns i, i + s, i + 2s and so on. Lists are
// sorted by row, so all blocks then move down the rows together, and find each other's rows in the L2 cache.
#pragma once

#include "sparse_conv/kernels.cuh"

namespace fatops::detail::convolution {

class PairSlice {
  static constexpr int kTurn = tuning::kPairsPerTurn;

 public:
  PairSlice() = default;

  // Slice `index` of the `count` that the list of `offset` has.
  __device__ __forceinline__ PairSlice(const WeightProblem& problem, int offset, int index, int count)
      : first_(int64_t{offset} * problem.capacity + int64_t{index} * kTurn),
        remaining_(problem.count(offset) - index * kTurn),
        period_(count * kTurn),
        length_(ceil_div(remaining_, period_) * kTurn) {}

  // In whole turns.
  __device__ __forceinline__ int length() const { return length_; }

  // The (input row, output row) at `position` of this slice, or two negative numbers.
  __device__ __forceinline__ int2 pair_at(const WeightProblem& problem, int position) const {
    const int64_t at = int64_t{position / kTurn} * period_ + position % kTurn;
    return at < remaining_ ? make_int2(__ldg(problem.inputs + first_ + at), __ldg(problem.outputs + first_ + at))
                           : make_int2(-1, -1);
  }

  static __device__ __forceinline__ bool is_inside(const WeightProblem& problem, int2 pair) {
    return within(pair.x, problem.feature_rows) && within(pair.y, problem.grad_rows);
  }

  // For the whole block. Fetches a batch of (input row, output row) ahead of the gathers, so that they need not wait.
  template <int Threads, int Batch>
  __device__ __forceinline__ void load_pairs(const WeightProblem& problem, int first, int2 (&pairs)[Batch]) const {
    __syncthreads();
#pragma unroll
    for (int position = block_thread(); position < Batch; position += Threads) {
      const int2 pair = pair_at(problem, first + position);
      pairs[position] = is_inside(problem, pair) ? pair : make_int2(-1, -1);
    }
    __syncthreads();
  }

 private:
  int64_t first_ = 0;
  int remaining_ = 0;  // Of the list, from `first_`.
  int period_ = 0;
  int length_ = 0;
};

// For the whole warp: the length of slices with which the lists have at most `slices.most` together.
__device__ __forceinline__ int slice_length(const WeightProblem& problem, const PairSlices& slices) {
  int64_t total = 0;
  FATOPS_KEEP_LOOP
  for (int offset = warp_lane(); offset < problem.volume; offset += kWarpSize) total += problem.count(offset);
  const int64_t even = ceil_div<int64_t>(sum_over_lanes(total), slices.most - problem.volume);
  return round_up(greater(static_cast<int>(lesser<int64_t>(even, problem.capacity)), 1), tuning::kPairsPerTurn);
}

__device__ __forceinline__ int sum_of_earlier_lanes(int own) {
  int through = own;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(kWholeWarp, through, distance);
    if (warp_lane() >= distance) through += lower;
  }
  return through - own;
}

// What one block sums.
struct WeightTile {
  int slot;  // Of its partial sums: the slice's number among those of all the lists.
  int first_row;
  int first_column;
  PairSlice slice;  // Empty for a block beyond the last slice.

  // For the whole warp.
  __device__ __forceinline__ WeightTile(const WeightProblem& problem, const PairSlices& slices, int tile_m,
                                        int tile_n) {
    const unsigned tiles_n = ceil_div(problem.out_channels, tile_n);
    const unsigned tiles = ceil_div(problem.in_channels, tile_m) * tiles_n;
    slot = static_cast<int>(blockIdx.x / tiles);
    first_row = static_cast<int>(blockIdx.x % tiles / tiles_n * tile_m);
    first_column = static_cast<int>(blockIdx.x % tiles_n * tile_n);
    if (!slices.operands_are_ready) pdl_wait();
    pdl_launch_dependents();
    // Only the GPU knows the lists' lengths. Every warp cuts them alike, a list to a lane, which saves a launch.
    const int length = slice_length(problem, slices);
    const bool lists_starts = global_thread() < kWarpSize;
    FATOPS_KEEP_LOOP
    for (int first = 0, before = 0; first <= problem.volume && (before <= slot || lists_starts); first += kWarpSize) {
      const int offset = first + warp_lane();
      const int own = offset < problem.volume ? ceil_div(problem.count(offset), length) : 0;
      const int start = before + sum_of_earlier_lanes(own);
      if (lists_starts && offset <= problem.volume) slices.starts[offset] = start;
      if (const unsigned holder = __ballot_sync(kWholeWarp, within(slot - start, own)); holder != 0) {
        const int lane = __ffs(static_cast<int>(holder)) - 1;
        slice = {problem, first + lane, slot - __shfl_sync(kWholeWarp, start, lane),
                 __shfl_sync(kWholeWarp, own, lane)};
      }
      before = __shfl_sync(kWholeWarp, start + own, kWarpSize - 1);
    }
  }

  // The partial sums of one input channel.
  template <typename Real>
  __device__ __forceinline__ Real* partials(const WeightProblem& problem, const PairSlices& slices, int row) const {
    return static_cast<Real*>(slices.partials) + (int64_t{slot} * problem.in_channels + row) * problem.out_channels;
  }
};

}  // namespace fatops::detail::convolution
