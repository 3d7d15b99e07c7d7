// The twin of ops/core/cuda/barrier_ptx.cuh.
#pragma once

#include "core/cuda/ptx.cuh"

namespace fatops::detail::ptx {

struct alignas(8) Mbarrier {
  uint32_t phase;
  uint16_t arrivals;
  uint16_t pending;
};

inline void mbarrier_init(Mbarrier& barrier, int arrivals) {
  require_arch(80);
  emulator::require(emulator::is_shared(&barrier, sizeof(barrier)), "an mbarrier must lie in shared memory");
  barrier = {0, static_cast<uint16_t>(arrivals), static_cast<uint16_t>(arrivals)};
}

inline void mbarrier_arrive(Mbarrier& barrier) {
  emulator::require(barrier.arrivals != emulator::kPoison, "an mbarrier must be initialised");
  if (--barrier.pending == 0) barrier = {barrier.phase + 1, barrier.arrivals, barrier.arrivals};
}

inline void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  commit_copies();
  wait_for_copies<0>();
  mbarrier_arrive(barrier);
}

inline bool mbarrier_test(const Mbarrier& barrier, unsigned parity) { return barrier.phase % 2 != parity; }

inline void mbarrier_wait(const Mbarrier& barrier, unsigned parity) {
  while (!mbarrier_test(barrier, parity)) emulator::wait_for_change(&barrier.phase);
}

inline void raise_flag(unsigned* flag, unsigned value) { *flag = value; }

// Blocks run one at a time, so a flag that an earlier one has not raised shows as a deadlock.
inline unsigned wait_for_flag(const unsigned* flag) {
  while (*flag == 0) emulator::wait_for_change(flag);
  return *flag;
}

}  // namespace fatops::detail::ptx
