// What a kernel needs whose warpgroups do different jobs. Only for sm_90a. tests/emulator has a twin of this file.
#pragma once

#include "core/cuda/barrier_ptx.cuh"

namespace fatops::detail::ptx {

// The memory that `Grid::shared_bytes` asked for, at the start of a period of the 128-byte swizzle. Its address is a
// constant, so it takes no register.
__device__ __forceinline__ char* aligned_dynamic_shared() {
  extern __shared__ __align__(1024) char aligned_shared_memory[];
  return aligned_shared_memory;
}

// Starts to copy `bytes`, a multiple of 16, from global to shared memory. That counts as one arrival once they are
// there.
__device__ __forceinline__ void copy_bulk(void* to, const void* from, int bytes, Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// A whole warpgroup gives up registers, or waits for those that another gave up, until each thread has `Count`.
template <int Count>
__device__ __forceinline__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace fatops::detail::ptx
