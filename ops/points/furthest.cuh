// Finding the furthest point of a warp or a block. This is the whole latency of a pick.
#pragma once

#include "core/cuda/launch.cuh"
#include "points/problem.h"

namespace fatops::detail::points {

// A squared distance, whose bits order as it does, above the complement of an index. So the greatest key is the next
// pick. The five bits below are free to say which lane held it. 0 is below the key of any point.
using Key = unsigned long long;
constexpr int kLaneBits = 5;
constexpr Key kLaneMask = kWarpSize - 1;
static_assert(kMaxSampled < 1 << (32 - kLaneBits));

__device__ __forceinline__ uint32_t tie_break(int index) { return ~static_cast<uint32_t>(index) << kLaneBits; }
__device__ __forceinline__ int index_of(Key key) { return static_cast<int>(~static_cast<uint32_t>(key) >> kLaneBits); }
__device__ __forceinline__ float distance_of(Key key) { return __uint_as_float(key >> 32); }
__device__ __forceinline__ int lane_of(Key key) { return static_cast<int>(key & kLaneMask); }

// The greatest key of the warp, with its lane.
__device__ __forceinline__ Key warp_greatest(Key key) {
  key |= warp_lane();
#if FATOPS_ARCH >= 80
  const auto high = static_cast<uint32_t>(key >> 32), top = __reduce_max_sync(kWholeWarp, high);
  return Key{top} << 32 | __reduce_max_sync(kWholeWarp, high == top ? static_cast<uint32_t>(key) : 0U);
#else
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) key = greater(key, __shfl_xor_sync(kWholeWarp, key, step));
  return key;
#endif
}

// It carries the point, since fetching that by its index would add a trip to the L2 cache to each pick.
struct Furthest {
  Key key;
  Point point;

  __device__ __forceinline__ void consider(const Point& other, float distance, uint32_t tie) {
    const Key other_key = Key{__float_as_uint(distance)} << 32 | tie;
    if (other_key > key) *this = {other_key, other};
  }

  __device__ __forceinline__ bool leads_warp() const { return lane_of(warp_greatest(key)) == warp_lane(); }

  __device__ __forceinline__ Furthest of_warp() const {
    const Key top = warp_greatest(key);
    const auto from_leader = [&](float value) { return __shfl_sync(kWholeWarp, value, lane_of(top)); };
    return {top & ~kLaneMask, {from_leader(point.x), from_leader(point.y), from_leader(point.z)}};
  }
};

// Lives in shared memory. Odd and even picks have their own slots, so a pick needs one barrier.
class BlockFurthest {
 public:
  // For the whole block. Of each warp, the lane that `leads` gives its `own`.
  __device__ __forceinline__ Furthest of(const Furthest& own, bool leads, int pick) {
    const int turn = pick & 1;
    if (leads) {
      keys_[turn][block_warp()] = own.key;
      points_[turn][block_warp()] = {own.point.x, own.point.y, own.point.z, 0};
    }
    __syncthreads();
    const Key top = warp_greatest(warp_lane() * kWarpSize < block_size() ? keys_[turn][warp_lane()] : 0);
    const float4 point = points_[turn][lane_of(top)];
    return {top & ~kLaneMask, {point.x, point.y, point.z}};
  }

 private:
  float4 points_[2][kWarpSize];
  Key keys_[2][kWarpSize];
};

}  // namespace fatops::detail::points
