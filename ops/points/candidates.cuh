// The candidates for the next picks of furthest point sampling, and how a warp finds its best.
#pragma once

#include "core/cuda/launch.cuh"
#include "points/problem.h"

namespace fatops::detail::points {

// A squared distance, whose bits order as it does, above the complement of an index. So the greatest key is the next
// pick. The five bits below are spare. 0 is below the key of any point.
using Key = unsigned long long;
constexpr int kSpareBits = 5;
constexpr Key kSpareMask = (1 << kSpareBits) - 1;
static_assert(kMaxSampled < 1 << (32 - kSpareBits));

__device__ __forceinline__ Key key_of(float distance, int index) {
  return Key{__float_as_uint(distance)} << 32 | ~static_cast<uint32_t>(index) << kSpareBits;
}
__device__ __forceinline__ int index_of(Key key) { return static_cast<int>(~static_cast<uint32_t>(key) >> kSpareBits); }
__device__ __forceinline__ float distance_of(Key key) { return __uint_as_float(key >> 32); }

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if FATOPS_ARCH >= 80
  return __reduce_max_sync(kWholeWarp, value);
#else
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) value = umax(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
#endif
}

__device__ __forceinline__ float warp_furthest(float distance) {
  return __uint_as_float(warp_max(__float_as_uint(distance)));
}

// The greatest key of the warp, with its lane in the spare bits.
__device__ __forceinline__ Key warp_greatest(Key key) {
  const auto high = static_cast<uint32_t>(key >> 32), top = warp_max(high);
  return Key{top} << 32 | warp_max(high == top ? static_cast<uint32_t>(key) | warp_lane() : 0);
}

__device__ __forceinline__ Point from_lane(const Point& point, int lane) {
  return {__shfl_sync(kWholeWarp, point.x, lane), __shfl_sync(kWholeWarp, point.y, lane),
          __shfl_sync(kWholeWarp, point.z, lane)};
}

// The furthest of some points. It carries the point itself, which would otherwise cost a trip to the L2 cache.
struct Candidate {
  Key key;
  Point point;
  float others;  // None of the other points is further than this.

  __device__ __forceinline__ void consider(Key other_key, const Point& other) {
    others = fmaxf(others, fminf(distance_of(key), distance_of(other_key)));
    if (other_key > key) key = other_key, point = other;
  }

  // For the whole warp. Returns true in one lane, whose candidate then stands for those of all.
  __device__ __forceinline__ bool merge_warp() {
    const bool leads = (warp_greatest(key) & kSpareMask) == static_cast<Key>(warp_lane());
    others = warp_furthest(leads ? others : distance_of(key));
    return leads;
  }
};

}  // namespace fatops::detail::points
