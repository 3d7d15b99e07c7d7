// Signals between warps that do different jobs, and between blocks. From sm_80. tests/emulator has a twin of this file.
#pragma once

#include "core/cuda/ptx.cuh"

namespace fatops::detail::ptx {

// A barrier in shared memory at which some threads arrive and others wait. A phase ends with the last of its arrivals,
// and the next one begins.
struct Mbarrier {
  uint64_t state;
};

// A block's barrier must come between this and any use.
__device__ __forceinline__ void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(&barrier))
               : "memory");
}

// Arrives once all of this thread's asynchronous copies so far have landed. The thread itself goes on.
__device__ __forceinline__ void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Whether `mbarrier_wait` would return at once. A thread can go on with other work while it waits for the answer.
__device__ __forceinline__ bool mbarrier_test(const Mbarrier& barrier, unsigned parity) {
  uint32_t has_ended;
  asm volatile("{ .reg .pred ended; mbarrier.test_wait.parity.shared.b64 ended, [%1], %2; selp.u32 %0, 1, 0, ended; }"
               : "=r"(has_ended)
               : "r"(shared_address(&barrier)), "r"(parity)
               : "memory");
  return has_ended != 0;
}

// Waits for the end of the even or the odd phase. A new barrier is in phase 0, so a wait for parity 1 returns at once.
__device__ __forceinline__ void mbarrier_wait(const Mbarrier& barrier, unsigned parity) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again; }" ::"r"(
          shared_address(&barrier)),
      "r"(parity)
      : "memory");
#else
  // This test does not block, and without the pause it would take shared memory's bandwidth from the other warps.
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.test_wait.parity.shared.b64 ended, [%0], %1; @ended bra done; "
      "nanosleep.u32 20; bra again; done: }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#endif
}

// Sets a flag in global memory. Whoever sees it also sees all that this thread has written or synchronised with.
__device__ __forceinline__ void raise_flag(unsigned* flag, unsigned value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Returns the flag once it is not 0. The block that raises it must have started already.
__device__ __forceinline__ unsigned wait_for_flag(const unsigned* flag) {
  unsigned value = 0;
  for (;;) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    if (value != 0) return value;
  }
}

}  // namespace fatops::detail::ptx
