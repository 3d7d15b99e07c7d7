// Arithmetic on two 16-bit numbers in one register, from sm_80. NaN passes through all of it.
#pragma once

#include "core/cuda/packs.cuh"

namespace fatops::detail {

constexpr uint32_t kPairSigns = 0x80008000U;

template <typename T>
__device__ __forceinline__ uint32_t pair_of(float low, float high) {
  const float values[] = {low, high};
  return bit_cast<uint32_t>(narrow_pack<T>(values));
}

template <typename T>
__device__ __forceinline__ auto as_native_pair(uint32_t pair) {
  return bit_cast<std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>>(pair);
}

template <typename T>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hadd2(as_native_pair<T>(a), as_native_pair<T>(b)));
}

template <typename T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2(as_native_pair<T>(a), as_native_pair<T>(b)));
}

// a * b + c
template <typename T>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return bit_cast<uint32_t>(__hfma2(as_native_pair<T>(a), as_native_pair<T>(b), as_native_pair<T>(c)));
}

template <typename T>
__device__ __forceinline__ uint32_t greater_of_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmax2_nan(as_native_pair<T>(a), as_native_pair<T>(b)));
}

// limit - |pair|
template <typename T>
__device__ __forceinline__ uint32_t room_below(uint32_t limit, uint32_t pair) {
  return bit_cast<uint32_t>(__hsub2(as_native_pair<T>(limit), __habs2(as_native_pair<T>(pair))));
}

// To [-limit, limit].
template <typename T>
__device__ __forceinline__ uint32_t clamp_pairs(uint32_t pair, uint32_t limit) {
  if constexpr (FATOPS_ARCH >= 86) {
    return ptx::lesser_magnitudes<T>(pair, limit);
  } else {
    return greater_of_pairs<T>(bit_cast<uint32_t>(__hmin2_nan(as_native_pair<T>(pair), as_native_pair<T>(limit))),
                               limit ^ kPairSigns);
  }
}

}  // namespace fatops::detail
