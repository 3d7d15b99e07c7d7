// The twin of ops/core/cuda/ptx.cuh: what each instruction does, and what it demands of its operands.
#pragma once

#include "core/numeric.h"
#include "cuda_runtime.h"
#include "emulator/matrices.h"

namespace fatops::detail::ptx {

using emulator::commit_copies;
using emulator::dynamic_shared;

inline void require_arch(int arch) {
  emulator::require(__CUDA_ARCH__ >= 10 * arch, "an instruction must exist on the emulated architecture");
}

// Not a multiple of 128, so that a kernel which needs more alignment must see to it.
constexpr int kSharedStart = 1024 + 48;

inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const char*>(pointer) - static_cast<const char*>(dynamic_shared()) +
                               kSharedStart);
}

inline void prefetch_to_l2(const void*) {}

inline void let_next_grid_start() { require_arch(90); }
inline void wait_for_previous_grid() { require_arch(90); }

inline void add_to_global(float* to, float a, float b, float c, float d) {
  require_arch(90);
  emulator::require(emulator::is_aligned(to, 16), "red.v4 needs an address aligned to 16 bytes");
  for (const float value : {a, b, c, d}) *to++ += value;
}

inline void copy_async(void* to, const void* from, int bytes) {
  require_arch(80);
  emulator::start_copy(to, 16, from, bytes);
}

inline void copy_async_or_clear(void* to, const void* from, bool present) {
  static const uint4 unread{};
  copy_async(to, present ? from : &unread, present ? 16 : 0);
}

template <int Pending>
void wait_for_copies() {
  require_arch(80);
  emulator::wait_for_copies(Pending);
}

template <typename T>
void mma_16x8x16(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  static_assert(std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>);
  require_arch(80);
  emulator::multiply_matrices(std::is_same_v<T, Half> ? emulator::Factors::fp16 : emulator::Factors::bf16, sums, a, b);
}

inline void mma_tf32_16x8x8(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  require_arch(80);
  emulator::multiply_matrices(emulator::Factors::tf32, sums, a, b);
}

template <int Count>
void load_matrices(uint32_t (&fragments)[Count], const void* shared_row) {
  static_assert(Count == 1 || Count == 2 || Count == 4);
  require_arch(75);
  emulator::load_matrices(fragments, Count, shared_row, false);
}

template <int Count>
void load_matrices_transposed(uint32_t (&fragments)[Count], const void* shared_row) {
  static_assert(Count == 1 || Count == 2 || Count == 4);
  require_arch(75);
  emulator::load_matrices(fragments, Count, shared_row, true);
}

inline uint32_t transpose_matrix(uint32_t fragment) {
  require_arch(75);
  return emulator::transpose_matrix(fragment);
}

inline uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  for (int index = 0; index < 4; ++index, selector >>= 4) {
    const uint32_t byte = (uint64_t{b} << 32 | a) >> 8 * (selector & 7) & 0xff;
    result |= ((selector & 8) == 0 ? byte : (byte >> 7) * 0xff) << 8 * index;
  }
  return result;
}

template <typename T>
uint32_t lesser_magnitudes(uint32_t a, uint32_t b) {
  require_arch(86);
  const auto half = [](uint32_t x, uint32_t y) -> uint32_t {
    const auto is_nan = [](uint32_t bits) { return std::isnan(widen(T{static_cast<uint16_t>(bits)})); };
    return is_nan(x) || is_nan(y) ? 0x7fff : lesser(x & 0x7fff, y & 0x7fff) | ((x ^ y) & 0x8000);
  };
  return half(a, b) | half(a >> 16, b >> 16) << 16;
}

}  // namespace fatops::detail::ptx
