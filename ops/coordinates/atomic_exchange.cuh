// How a GPU's threads enter rows into a `HashTable` together.
#pragma once

#include "core/cuda/launch.cuh"

namespace fatops::detail::coordinates {

struct AtomicExchange {
  static __host__ __device__ uint32_t compare_and_swap([[maybe_unused]] uint32_t* slot, uint32_t expected,
                                                       [[maybe_unused]] uint32_t entry) {
#ifdef __CUDA_ARCH__
    // Looking first spares duplicates from queueing on one address.
    const uint32_t found = *static_cast<volatile uint32_t*>(slot);
    return found == expected ? atomicCAS(slot, expected, entry) : found;
#else
    return expected;
#endif
  }
  static __host__ __device__ void keep_lower([[maybe_unused]] uint32_t* slot, [[maybe_unused]] uint32_t entry) {
#ifdef __CUDA_ARCH__
    atomicMin(slot, entry);
#endif
  }
};

}  // namespace fatops::detail::coordinates
