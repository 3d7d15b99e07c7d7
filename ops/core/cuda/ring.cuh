// A ring of slots that some warps fill and others empty.
#pragma once

#include "core/cuda/launch.cuh"

namespace fatops::detail {

// One side's place in a ring of slots, each of which has a barrier for becoming full and one for becoming empty.
struct RingPosition {
  int slot = 0;
  unsigned lap = 0;  // Its parity.

  __device__ __forceinline__ void advance(int slots) {
    if (++slot < slots) return;
    slot = 0;
    lap ^= 1;
  }
};

}  // namespace fatops::detail
