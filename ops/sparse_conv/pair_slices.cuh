// Split-K for the weight's gradient: a block sums one tile over one slice of an offset's pair list.
//
// A list with s slices is dealt out in turns of 32 pairs, and slice i gets turns i, i + s, i + 2s and so on. Lists are
// sorted by row, so all blocks then move down the rows together, and find each other's rows in the L2 cache.
//
// Very long lists are first cut into consecutive rounds, each of which is dealt out so, to a wave of blocks of its own.
// That bounds the error of a sum and, if each round waits for the one before, how far the blocks can drift apart.
#pragma once

#include <cmath>

#include "sparse_conv/kernels.cuh"
#include "sparse_conv/weight_tuning.h"

namespace fatops::detail::convolution {

class PairSlice {
  static constexpr int kTurn = kWarpSize;

 public:
  PairSlice() = default;

  // Slice `index` of the `count` that the list of `offset` has in each of its `rounds`. A late round may be empty.
  __device__ __forceinline__ PairSlice(const WeightProblem& problem, int offset, int index, int count, int round,
                                       int rounds)
      : period_(count * kTurn) {
    const int pairs = problem.count(offset);
    const int span = rounds == 1 ? pairs : round_up(ceil_div(pairs, rounds), count * kTurn);
    const int skipped = round * span + index * kTurn;
    first_ = int64_t{offset} * problem.capacity + skipped;
    remaining_ = greater(lesser((round + 1) * span, pairs) - skipped, 0);
    length_ = static_cast<int>(ceil_div(remaining_, period_) * kTurn);
  }

  // In whole turns.
  __device__ __forceinline__ int length() const { return length_; }

  // Where `position` of this slice lies in the list, counted from the slice's first pair.
  __device__ __forceinline__ unsigned place_of(unsigned position) const {
    return position / kTurn * period_ + position % kTurn;
  }

  __device__ __forceinline__ bool has_turn(unsigned place) const { return place / kTurn * kTurn < remaining_; }

  // The (input row, output row) there, or two negative numbers.
  __device__ __forceinline__ int2 pair_in(const WeightProblem& problem, unsigned place) const {
    const int64_t at = first_ + place;
    return place < remaining_ ? make_int2(__ldg(problem.inputs + at), __ldg(problem.outputs + at)) : make_int2(-1, -1);
  }

  __device__ __forceinline__ int2 pair_at(const WeightProblem& problem, unsigned position) const {
    return pair_in(problem, place_of(position));
  }

  // A pair with a row outside its operand counts as missing.
  static __device__ __forceinline__ int2 checked(const WeightProblem& problem, int2 pair) {
    return within(pair.x, problem.feature_rows) && within(pair.y, problem.grad_rows) ? pair : make_int2(-1, -1);
  }

 private:
  int64_t first_;
  unsigned remaining_;  // Of the list, from `first_`.
  unsigned period_;
  int length_;
};

// Feeds a mainloop with `TileK` pairs a step. They are fetched a batch ahead of their use, one by each thread, so the
// gathers never wait for their indices. From the fourth step on, a barrier must come before each.
template <int Threads, int TileK>
class PairQueue {
  static_assert(Threads % TileK == 0 && Threads / TileK >= 4);

 public:
  using Storage = int2[2 * Threads];

  // For the whole block.
  __device__ __forceinline__ PairQueue(const WeightProblem& problem, const PairSlice& slice, Storage& pairs)
      : problem_(problem), slice_(slice), pairs_(pairs), fetched_(slice.pair_at(problem, block_thread())) {
    refill();
    __syncthreads();
  }

  __device__ __forceinline__ int steps() const { return ceil_div(slice_.length(), TileK); }

  // The next step's pairs.
  __device__ __forceinline__ const int2* next() {
    const int2* step = pairs_ + position_ % (2 * Threads);
    position_ += TileK;
    if (position_ % Threads == 0) refill();
    return step;
  }

 private:
  __device__ __forceinline__ void refill() {
    const int2 pair = fetched_;
    fetched_ = slice_.pair_at(problem_, position_ + Threads + threadIdx.x);
    pairs_[position_ % (2 * Threads) + threadIdx.x] = PairSlice::checked(problem_, pair);
  }

  const WeightProblem& problem_;
  const PairSlice& slice_;
  Storage& pairs_;
  int2 fetched_;
  unsigned position_ = 0;
};

__device__ __forceinline__ int slices_of_list(int pairs, float slices_per_pair) {
  return static_cast<int>(ceilf(static_cast<float>(pairs) * slices_per_pair));
}

// For the whole warp: the finest cut with which the lists have at most `slices.most` slices together. Each list rounds
// its number up, so reserving one slice for each is safe, and about half as many is usually enough. Each pair of lanes
// tries one size of the reserve.
__device__ __forceinline__ float slices_per_pair(const WeightProblem& problem, const PairSlices& slices) {
  constexpr int kTries = kWarpSize / 2;
  // The whole warp reads the counts at once here, so the tries below find them in the cache.
  int64_t pairs = 0;
#pragma unroll 4
  for (int offset = warp_lane(); offset < problem.volume; offset += kWarpSize) pairs += problem.count(offset);
  const auto total = static_cast<float>(sum_over_lanes(pairs));
  const int reserve = problem.volume - problem.volume * (warp_lane() / 2) / kTries;
  const float own =
      fminf(static_cast<float>(slices.most - reserve) / fmaxf(total, 1), 1.0F / tuning::kMinPairsPerSlice);
  int needed = 0;
#pragma unroll 7
  for (int offset = warp_lane() % 2; offset < problem.volume; offset += 2)
    needed += slices_of_list(problem.count(offset), own);
  needed = sum_over_lanes(needed, 2);
  return __shfl_sync(kWholeWarp, own, __popc(__ballot_sync(kWholeWarp, needed <= slices.most)) - 1);
}

__device__ __forceinline__ int sum_of_earlier_lanes(int own) {
  int through = own;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(kWholeWarp, through, distance);
    if (warp_lane() >= distance) through += lower;
  }
  return through - own;
}

// What one block sums. It lives in shared memory, and so takes no registers from the mainloop.
struct WeightTile {
  PairSlice slice;
  bool is_idle;  // The block lies beyond the last slice.
  int slot;      // Of its partial sums. Those of a list are adjacent.
  int first_row;
  int first_column;

  // For the whole block.
  __device__ __forceinline__ void find(const WeightProblem& problem, const PairSlices& slices, int tile_m, int tile_n) {
    if (!slices.starts_early) pdl_wait();
    pdl_launch_dependents();
    if (block_warp() == 0) {
      const unsigned tiles_n = ceil_div(problem.out_channels, tile_n);
      const unsigned tiles = ceil_div(problem.in_channels, tile_m) * tiles_n;
      if (warp_lane() == 0) {
        *this = {{},
                 true,
                 0,
                 static_cast<int>(blockIdx.x % tiles / tiles_n * tile_m),
                 static_cast<int>(blockIdx.x % tiles_n * tile_n)};
      }
      __syncwarp();
      cut_lists(problem, slices, static_cast<int>(blockIdx.x / tiles));
    }
    __syncthreads();
  }

  // The partial sums of one input channel.
  template <typename Real>
  __device__ __forceinline__ Real* partials(const WeightProblem& problem, const PairSlices& slices, int row) const {
    return static_cast<Real*>(slices.partials) + slot * slot_elements(problem) + int64_t{row} * problem.out_channels;
  }

 private:
  // Only the GPU knows the lists' lengths. Every block cuts them alike, a list to a lane, which saves a launch.
  __device__ __forceinline__ void cut_lists(const WeightProblem& problem, const PairSlices& slices, int job) {
    const int round = slices.first_round + job / slices.most;
    const int number = job % slices.most;  // Among the slices of all the lists.
    const float rate = slices_per_pair(problem, slices);
    const bool lists_starts = blockIdx.x == 0;
    FATOPS_KEEP_LOOP
    for (int first = 0, before = 0; first <= problem.volume && (before <= number || lists_starts); first += kWarpSize) {
      const int offset = first + warp_lane();
      const int own = offset < problem.volume ? slices_of_list(problem.count(offset), rate) : 0;
      const int start = before + sum_of_earlier_lanes(own);
      if (lists_starts && offset <= problem.volume) slices.starts[offset] = start * slices.rounds;
      if (within(number - start, own)) {
        slice = {problem, offset, number - start, own, round, slices.rounds};
        is_idle = false;
        slot = number * slices.rounds + round;
      }
      before = __shfl_sync(kWholeWarp, start + own, kWarpSize - 1);
    }
  }
};

}  // namespace fatops::detail::convolution
