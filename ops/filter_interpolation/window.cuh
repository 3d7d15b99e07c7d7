// The part of a frame that a tile reads, passed through shared memory four channels at a time.
//
// Sixteen taps for each element make shared memory the bottleneck next to device memory. So a pixel's four channels lie
// side by side: a tap is one 16-byte load, and only eight neighbouring lanes need to agree for it to be free of bank
// conflicts. The next four channels are in flight, in registers, while these are used.
#pragma once

#include <climits>

#include "core/cuda/packs.cuh"
#include "core/cuda/tiling.cuh"
#include "filter_interpolation/plan.h"
#include "filter_interpolation/tuning.h"

namespace fatops::detail::interpolation {

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kStrip = 2;  // A thread's pixels, one below the other.
constexpr int kFastTaps = kFastSize * kFastSize;

using StripTiles = Tiling<kWarps * kStrip, kWarpSize>;
using RowTiles = Tiling<kWarps, kWarpSize>;

constexpr int kSlots = kSlotsPerThread * kThreads;
constexpr int kZeroSlot = kSlots - 1;

template <typename T>
__device__ __forceinline__ Accumulator<T> read(const T* from) {
  Accumulator<T> value[1];
  load_widened(from, value);
  return value[0];
}

__device__ __forceinline__ void add_product(float (&accumulators)[kGroup], float weight, const float4& slot) {
  accumulators[0] += weight * slot.x;
  accumulators[1] += weight * slot.y;
  accumulators[2] += weight * slot.z;
  accumulators[3] += weight * slot.w;
}

// Writes one pixel of `Count` planes, or of the `available` ones if those are fewer.
template <typename T, int Count>
__device__ __forceinline__ void store_channels(T* to, int64_t area, int available,
                                               const Accumulator<T> (&accumulators)[Count]) {
#pragma unroll
  for (int channel = 0; channel < Count; ++channel) {
    if (channel < available) to[channel * area] = narrow<T>(accumulators[channel]);
  }
}

// Writes one pixel of a group, which begins at channel `first` of `planes`.
template <typename T>
__device__ __forceinline__ void store_group(T* planes, int plane_bytes, int first, int pixel,
                                            const float (&accumulators)[kGroup]) {
  T* to = row_at(planes + pixel, first, plane_bytes);
#pragma unroll
  for (int channel = 0; channel < kGroup; ++channel)
    *row_at(to, channel, plane_bytes) = narrow<T>(accumulators[channel]);
}

// The bounds of some pixels, both ends included.
struct Box {
  int left;
  int top;
  int right;
  int bottom;

  static __device__ __forceinline__ Box none() { return {INT_MAX, INT_MAX, INT_MIN, INT_MIN}; }
  __device__ __forceinline__ bool empty() const { return left > right; }

  __device__ __forceinline__ void include(const Box& other) {
    *this = {lesser(left, other.left), lesser(top, other.top), greater(right, other.right),
             greater(bottom, other.bottom)};
  }
};

// Every thread must call it, once.
__device__ __forceinline__ Box bounds_over_block(Box box) {
  __shared__ Box of_warps[kWarps];
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const auto other = [&](int edge) { return __shfl_xor_sync(kWholeWarp, edge, distance); };
    box.include({other(box.left), other(box.top), other(box.right), other(box.bottom)});
  }
  if (warp_lane() == 0) of_warps[block_thread() / kWarpSize] = box;
  __syncthreads();
#pragma unroll
  for (const Box& other : of_warps) box.include(other);
  return box;
}

class Window {
 public:
  // The box may reach outside the frame, where the window repeats the border.
  __device__ __forceinline__ explicit Window(const Box& box)
      : left_(box.left),
        top_(box.top),
        columns_(box.empty() ? 0 : box.right - box.left + 1),
        rows_(box.empty() ? 0 : box.bottom - box.top + 1) {
    // With whole banks to a row, lanes that read different rows still miss each other.
    constexpr int kSlotsAcrossBanks = 8;
    const int padded = round_up(columns_, kSlotsAcrossBanks);
    pitch_ = greater(padded * rows_ <= kZeroSlot ? padded : columns_, 1);
  }

  __device__ __forceinline__ bool fits() const { return pitch_ * rows_ <= kZeroSlot; }
  __device__ __forceinline__ int pitch() const { return pitch_; }
  // Wraps round for a pixel far outside the window.
  __device__ __forceinline__ int slot(int x, int y) const {
    return static_cast<int>((static_cast<uint32_t>(y) - top_) * pitch_ + x - left_);
  }

  // Calls `body(slots, first channel)` in every thread. `buffers` has 2 * kSlots. The last group may overlap the one
  // before it, which spares every group a test for the end.
  template <typename T, typename Body>
  __device__ __forceinline__ void for_each_group(const Problem& problem, const T* planes, float4* buffers,
                                                 const Body& body) const {
    const FrameShape& shape = problem.shape;
    int pixels[kSlotsPerThread];
#pragma unroll
    for (int turn = 0; turn < kSlotsPerThread; ++turn) {
      const int slot = turn * kThreads + block_thread();
      const int row = slot / pitch_;
      const int column = slot - row * pitch_;
      pixels[turn] = row < rows_ && column < columns_ ? clamp_index(top_ + row, shape.height) * shape.width +
                                                            clamp_index(left_ + column, shape.width)
                                                      : -1;
    }
    if (block_thread() < 2) buffers[block_thread() * kSlots + kZeroSlot] = {};

    Pack<T, 1> fetched[kSlotsPerThread][kGroup] = {};
    const int plane_bytes = shape.area() * sizeof(T);
    const auto fetch = [&](int first) {
      const T* group = row_at(planes, first, plane_bytes);
#pragma unroll
      for (int turn = 0; turn < kSlotsPerThread; ++turn) {
        if (pixels[turn] < 0) continue;
        const T* from = row_at(group, pixels[turn], sizeof(T));
#pragma unroll
        for (int channel = 0; channel < kGroup; ++channel) {
          fetched[turn][channel] = Pack<T, 1>::load_constant(row_at(from, channel, plane_bytes));
        }
      }
    };
    const int last = problem.channels - kGroup;
    fetch(0);
#pragma unroll 1
    for (int first = 0; first < problem.channels; first += kGroup) {
      // One barrier is enough: a thread that has passed the last one knows that all are done with this buffer.
      float4* slots = buffers + first / kGroup % 2 * kSlots;
#pragma unroll
      for (int turn = 0; turn < kSlotsPerThread; ++turn) {
        const auto value = [&](int channel) { return widen(bit_cast<T>(fetched[turn][channel])); };
        if (pixels[turn] >= 0) slots[turn * kThreads + block_thread()] = {value(0), value(1), value(2), value(3)};
      }
      if (first + kGroup < problem.channels) fetch(lesser(first + kGroup, last));
      __syncthreads();
      body(slots, lesser(first, last));
    }
  }

 private:
  int left_;
  int top_;
  int columns_;
  int rows_;
  int pitch_;
};

}  // namespace fatops::detail::interpolation
