// The twin of ops/core/cuda/warpgroup_ptx.cuh. A product is taken at once, so a missing fence or wait does not show.
#pragma once

#include "core/cuda/ptx.cuh"

namespace fatops::detail::ptx {

constexpr bool kHasWgmma = __CUDA_ARCH__ == 900;

inline void fence_proxy_async() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
inline void wgmma_wait_for_all_but_last() {}

template <int Count>
void wgmma_wait(float (&)[Count]) {}

template <typename T>
float as_operand(T element) {
  return bit_cast<float>(bit_cast<uint32_t>(widen(element)) & 0xffffe000U);
}

// The 32 bytes of K of one row of A, or of one column of B.
template <typename T, bool Transposed>
void read_operand(uint64_t descriptor, int index, float (&values)[32 / sizeof(T)]) {
  emulator::require(descriptor >> 62 == 1, "only the 128-byte swizzle is emulated");
  const auto field = [&](int bit) { return static_cast<int>(descriptor >> bit & 0x3fff) * 16; };
  constexpr int kSize = sizeof(T), kPerRow = 128 / kSize;
  for (int depth = 0; depth < 32 / kSize; ++depth) {
    const int plain = field(0) + (Transposed ? index / kPerRow * field(16) + index % kPerRow * kSize +
                                                   depth / 8 * field(32) + depth % 8 * 128
                                             : index / 8 * field(32) + index % 8 * 128 + depth * kSize);
    const T element = *reinterpret_cast<const T*>(static_cast<const char*>(dynamic_shared()) +
                                                  ((plain ^ (plain >> 3 & 0x70)) - kSharedStart));
    values[depth] = as_operand(element);
  }
}

template <typename T, int N, bool Transposed>
void add_products(float* sums, const float (&rows)[2][32 / sizeof(T)], uint64_t b) {
  emulator::require(kHasWgmma, "wgmma needs sm_90a");
  float column[32 / sizeof(T)];
  for (int index = 0; index < N / 4; ++index) {
    read_operand<T, Transposed>(b, index / 2 * 8 + static_cast<int>(threadIdx.x % 4) * 2 + index % 2, column);
    for (int half = 0; half < 2; ++half) {
      for (size_t depth = 0; depth < 32 / sizeof(T); ++depth)
        sums[index / 2 * 4 + 2 * half + index % 2] += rows[half][depth] * column[depth];
    }
  }
}

template <typename T, int N, bool Transposed>
void wgmma(float* sums, uint64_t a, uint64_t b) {
  const auto thread = static_cast<int>(threadIdx.x % 128);
  float rows[2][32 / sizeof(T)];
  for (int half = 0; half < 2; ++half)
    read_operand<T, Transposed>(a, thread / 32 * 16 + thread % 32 / 4 + 8 * half, rows[half]);
  add_products<T, N, Transposed>(sums, rows, b);
}

template <typename T, int N>
void wgmma(float* sums, const uint32_t (&a)[4], uint64_t b) {
  float rows[2][32 / sizeof(T)];
  for (int index = 0; index < 16; ++index) {
    const uint32_t word = __shfl_sync(~0U, a[index / 4], index % 4, 4);
    T elements[4 / sizeof(T)];
    memcpy(elements, &word, sizeof(word));
    float* to = rows[index / 4 % 2] + (index / 8 * 4 + index % 4) * std::size(elements);
    for (const T element : elements) *to++ = as_operand(element);
  }
  add_products<T, N, false>(sums, rows, b);
}

}  // namespace fatops::detail::ptx
