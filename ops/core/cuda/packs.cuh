// Wide loads, stores and atomic sums of consecutive elements, converted to and from the accumulator type.
#pragma once

#include "core/cuda/launch.cuh"

namespace fatops::detail {

// The elements of T in the widest access.
template <typename T>
constexpr int kPerVector = 16 / sizeof(T);

template <int Bytes>
using Word =
    std::conditional_t<Bytes >= 16, uint4,
                       std::conditional_t<Bytes == 8, uint2, std::conditional_t<Bytes == 4, uint32_t, uint16_t>>>;

// N elements that move in as few instructions as their size allows. Addresses must be aligned to that size, up to 16.
template <typename T, int N>
struct Pack {
  using Unit = Word<sizeof(T) * N>;
  static constexpr int kUnits = sizeof(T) * N / sizeof(Unit);
  Unit units[kUnits];

  // For data that no thread writes during the kernel.
  static __device__ __forceinline__ Pack load_constant(const T* from) {
    Pack pack;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) pack.units[unit] = __ldg(reinterpret_cast<const Unit*>(from) + unit);
    return pack;
  }

  static __device__ __forceinline__ Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }
};

// The address of a row, at least 0, in one multiply-add. With signed factors the compiler spends five instructions.
template <typename T>
__device__ __forceinline__ T* row_at(T* first, int row, int pitch_bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) +
                              uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(pitch_bytes));
}

// Element `index` of the 32-bit `words`. With a constant index, this is one instruction at most.
template <typename T>
__device__ __forceinline__ Accumulator<T> widen_element(const uint32_t* words, int index) {
  if constexpr (std::is_same_v<T, double>) {
    const ptrdiff_t low = ptrdiff_t{2} * index;
    return __hiloint2double(static_cast<int>(words[low + 1]), static_cast<int>(words[low]));
  } else if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(words[index]);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(index % 2 == 0 ? words[index / 2] << 16 : words[index / 2] & 0xffff0000U);
  } else {
    const auto pair = bit_cast<__half2_raw>(words[index / 2]);
    return index % 2 == 0 ? __low2float(pair) : __high2float(pair);
  }
}

template <typename T, int N>
__device__ __forceinline__ void widen_pack(const Pack<T, N>& pack, Accumulator<T> (&values)[N]) {
  if constexpr (N == 1) {
    values[0] = widen(bit_cast<T>(pack));
  } else {
    uint32_t words[sizeof(pack) / 4];
    memcpy(words, &pack, sizeof(pack));
#pragma unroll
    for (int index = 0; index < N; ++index) values[index] = widen_element<T>(words, index);
  }
}

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> narrow_pack(const Accumulator<T> (&values)[N]) {
  if constexpr (sizeof(T) > 2) {
    return bit_cast<Pack<T, N>>(values);
  } else if constexpr (N == 1) {
    return bit_cast<Pack<T, N>>(narrow<T>(values[0]));
  } else {
    uint32_t words[N / 2];
#pragma unroll
    for (int index = 0; index < N; index += 2) {
      if constexpr (std::is_same_v<T, Half>) {
        words[index / 2] = bit_cast<uint32_t>(__floats2half2_rn(values[index], values[index + 1]));
      } else {
        words[index / 2] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[index], values[index + 1]));
      }
    }
    return bit_cast<Pack<T, N>>(words);
  }
}

template <typename T, int N>
__device__ __forceinline__ void load_widened(const T* from, Accumulator<T> (&values)[N]) {
  widen_pack(Pack<T, N>::load_constant(from), values);
}

template <typename T, int N>
__device__ __forceinline__ void store_narrowed(T* to, const Accumulator<T> (&values)[N]) {
  narrow_pack<T>(values).store(to);
}

// Calls `body(the array's elements)`. Unlike with `AnyFloats::load`, the body's loads can then be in flight together.
template <typename Body>
__device__ __forceinline__ void with_elements(const AnyFloats& array, const Body& body) {
  if (array.dtype == DType::f32) return body(static_cast<float*>(array.data));
  if (array.dtype == DType::f16) return body(static_cast<Half*>(array.data));
  if (array.dtype == DType::bf16) return body(static_cast<BFloat16*>(array.data));
  body(static_cast<double*>(array.data));
}

__device__ __forceinline__ void atomic_add(float* to, float value) { atomicAdd(to, value); }

__device__ __forceinline__ void atomic_add(double* to, double value) {
#if FATOPS_ARCH >= 60
  atomicAdd(to, value);
#else
  auto* bits = reinterpret_cast<unsigned long long*>(to);
  for (unsigned long long seen = *bits, expected = ~seen; seen != expected;) {
    expected = seen;
    seen = atomicCAS(bits, expected, bit_cast<unsigned long long>(bit_cast<double>(expected) + value));
  }
#endif
}

// The first image that can add four floats to global memory in one instruction.
constexpr int kVectorAtomicsArch = 90;

// Adds to N consecutive elements of global memory, aligned as for a Pack.
template <typename Real, int N>
__device__ __forceinline__ void atomic_add(Real* to, const Real (&values)[N]) {
  if constexpr (FATOPS_ARCH >= kVectorAtomicsArch && std::is_same_v<Real, float> && N % 4 == 0) {
#pragma unroll
    for (int index = 0; index < N; index += 4) {
      ptx::add_to_global(to + index, values[index], values[index + 1], values[index + 2], values[index + 3]);
    }
  } else {
#pragma unroll
    for (int index = 0; index < N; ++index) atomic_add(to + index, values[index]);
  }
}

// The sum over each aligned group of `lanes` lanes (a power of two), in all of them.
template <typename Real>
__device__ __forceinline__ Real sum_over_lanes(Real value, int lanes = kWarpSize) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

}  // namespace fatops::detail
