// The part of the weight's gradient that one block sums: a tile, over a piece of one offset's pair list.
#pragma once

#include "sparse_conv/tensor_kernels.cuh"

namespace fatops::detail::convolution {

// An offset's pieces take turns along its list. So all blocks move down the rows together, and share them in the cache.
struct Piece {
  static constexpr int kTurn = 32;  // Pairs.

  int index;
  int first_row;
  int first_column;
  int length = 0;  // 0 for a block beyond the last piece.

  // For the whole warp. `sums.starts` has each offset's first piece, and then the number of pieces.
  __device__ __forceinline__ Piece(const WeightProblem& problem, const PieceSums& sums, int rows, int columns) {
    const unsigned across = ceil_div(problem.out_channels, columns);
    const unsigned tiles = ceil_div(problem.in_channels, rows) * across;
    index = static_cast<int>(blockIdx.x / tiles);
    first_row = static_cast<int>(blockIdx.x % tiles / across * rows);
    first_column = static_cast<int>(blockIdx.x % across * columns);
    if (!sums.starts_are_ready) pdl_wait();
    pdl_launch_dependents();
    // The offset is the last whose first piece is not after this one. A warp searches 32 ways at a time.
    int offset = 0, start = 0, step = 1;
    while (step * kWarpSize <= problem.volume) step *= kWarpSize;
    for (; step > 0; step /= kWarpSize) {
      const int probe = offset + warp_lane() * step;
      const int own = probe <= problem.volume ? __ldcg(sums.starts + probe) : INT32_MAX;
      const int lane = __popc(__ballot_sync(kWholeWarp, own <= index)) - 1;
      offset += lane * step;
      start = __shfl_sync(kWholeWarp, own, lane);
    }
    if (offset == problem.volume) return;
    const int skipped = (index - start) * kTurn;
    first_ = int64_t{offset} * problem.capacity + skipped;
    remaining_ = problem.count(offset) - skipped;
    sharers_ = __ldcg(sums.starts + offset + 1) - start;
    length = ceil_div(remaining_, sharers_ * kTurn) * kTurn;
  }

  // The (input row, output row) at `position` of this piece, or two negative numbers.
  __device__ __forceinline__ int2 pair_at(const WeightProblem& problem, int position) const {
    const int64_t at = int64_t{position / kTurn} * (sharers_ * kTurn) + position % kTurn;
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
  int sharers_ = 0;
};

}  // namespace fatops::detail::convolution
