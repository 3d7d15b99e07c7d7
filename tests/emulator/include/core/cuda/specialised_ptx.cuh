// The twin of ops/core/cuda/specialised_ptx.cuh. A copy is done at once.
#pragma once

#include "core/cuda/barrier_ptx.cuh"

namespace fatops::detail::ptx {

inline char* aligned_dynamic_shared() {
  char* const memory = static_cast<char*>(dynamic_shared());
  return memory + (-shared_address(memory) & 1023);
}

inline void copy_bulk(void* to, const void* from, int bytes, Mbarrier& barrier) {
  require_arch(90);
  emulator::require(emulator::is_shared(to, bytes), "a bulk copy must go to shared memory");
  emulator::require((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 16 == 0,
                    "a bulk copy must be aligned to 16 bytes");
  memcpy(to, from, bytes);
  mbarrier_arrive(barrier);
}

template <int Count>
void lower_registers() {}
template <int Count>
void raise_registers() {}

}  // namespace fatops::detail::ptx
