// How a warp of the tensor-core gathers finds its rows and their neighbours.
#pragma once

#include "core/cuda/packs.cuh"
#include "sparse_conv/plan.h"

namespace fatops::detail::convolution {

static_assert(kOffsetsPerPass == kWarpSize);

// Hides where a pitch comes from. Otherwise the compiler widens it once, outside a loop, and then spends a second
// instruction on each address.
__device__ __forceinline__ int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Consecutive rows of the sorted order, a row to a lane. It is checked only when it is read, so that the warp need not
// wait for the load.
template <int Rows>
class SlabRows {
 public:
  // A negative position gives no rows.
  __device__ __forceinline__ SlabRows(const GatherProblem& problem, int first_position) {
    const int position = first_position + warp_lane() % Rows;
    const bool exists = first_position >= 0 && position < problem.m;
    row_ = exists ? position : -1;
    if (exists && problem.order != nullptr) row_ = __ldg(problem.order + position);
  }

  // This lane's, or -1.
  __device__ __forceinline__ int own(const GatherProblem& problem) const { return within(row_, problem.m) ? row_ : -1; }

 private:
  int row_;
};

// The neighbours of a slab's rows under a pass of offsets, an offset to a lane.
template <int Rows>
class SlabNeighbors {
 public:
  // For the whole warp. A missing row repeats one that is there, and a lane past the kernel repeats the last offset, so
  // that no load needs a condition.
  __device__ __forceinline__ void load(const GatherProblem& problem, const SlabRows<Rows>& rows, int first_offset) {
    const int own = rows.own(problem);
    const unsigned lanes = __ballot_sync(kWholeWarp, own >= 0);
    const int stand_in = __shfl_sync(kWholeWarp, own, __popc((lanes & -lanes) - 1) % kWarpSize);
    const int row = own >= 0 ? own : stand_in;
    if (problem.neighbors == nullptr || lanes == 0) {
#pragma unroll
      for (int index = 0; index < Rows; ++index) of_[index] = __shfl_sync(kWholeWarp, row, index);
      return;
    }
    const int offset = min(first_offset + warp_lane(), problem.volume - 1);
    const int32_t* entries = problem.neighbors + (problem.mirrored ? problem.volume - 1 - offset : offset);
    const int pitch = pinned(problem.volume * int{sizeof(int32_t)});
#pragma unroll
    for (int index = 0; index < Rows; ++index)
      of_[index] = __ldg(row_at(entries, __shfl_sync(kWholeWarp, row, index), pitch));
  }

  // For the whole warp: a bit for each offset that some row has.
  __device__ __forceinline__ unsigned present(const GatherProblem& problem, int first_offset) const {
    unsigned least = UINT32_MAX;
#pragma unroll
    for (const int neighbor : of_) least = min(least, static_cast<unsigned>(neighbor));
    return __ballot_sync(kWholeWarp,
                         first_offset + warp_lane() < problem.volume && least < static_cast<unsigned>(problem.a_rows));
  }

  // Stores this lane's, with the rows that are `Stride` apart side by side: those will be one reader's.
  template <int Stride>
  __device__ __forceinline__ void store(int* to) const {
    const auto at = [&](int place) { return of_[place % (Rows / Stride) * Stride + place / (Rows / Stride)]; };
#pragma unroll
    for (int place = 0; place < Rows; place += 4)
      *reinterpret_cast<int4*>(to + place) = make_int4(at(place), at(place + 1), at(place + 2), at(place + 3));
  }

 private:
  int of_[Rows];
};

}  // namespace fatops::detail::convolution
