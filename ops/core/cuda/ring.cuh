// A ring of slots that some warps fill and others empty.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/specialised_ptx.cuh"
#include "core/cuda/warpgroup_ptx.cuh"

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

// In shared memory. From sm_80.
template <int Slots>
class RingBarriers {
 public:
  // For the whole block, before a barrier. A slot is full after `writers` arrivals, and empty after `readers`.
  __device__ __forceinline__ void init(int writers, int readers) {
    if (block_thread() >= Slots) return;
    ptx::mbarrier_init(full_[block_thread()], writers);
    ptx::mbarrier_init(empty_[block_thread()], readers);
  }

  // The same for a ring that takes bulk copies, which see the barriers through the async proxy.
  __device__ __forceinline__ void init_for_bulk_copies(int writers, int readers) {
    init(writers, readers);
    if (block_thread() < Slots) ptx::fence_proxy_async();
  }

  __device__ __forceinline__ void wait_until_empty(RingPosition at) { ptx::mbarrier_wait(empty_[at.slot], at.lap ^ 1); }
  __device__ __forceinline__ void wait_until_full(RingPosition at) { ptx::mbarrier_wait(full_[at.slot], at.lap); }
  __device__ __forceinline__ bool is_full(RingPosition at) { return ptx::mbarrier_test(full_[at.slot], at.lap); }

  // Each of these is one arrival.
  __device__ __forceinline__ void fill(RingPosition at) { ptx::mbarrier_arrive(full_[at.slot]); }
  __device__ __forceinline__ void fill_by_copies(RingPosition at) { ptx::mbarrier_arrive_after_copies(full_[at.slot]); }
  __device__ __forceinline__ void fill_by_bulk_copy(RingPosition at, void* to, const void* from, int bytes) {
    ptx::copy_bulk(to, from, bytes, full_[at.slot]);
  }
  __device__ __forceinline__ void release(RingPosition at) { ptx::mbarrier_arrive(empty_[at.slot]); }
  __device__ __forceinline__ void release_as_warp(RingPosition at) {
    __syncwarp();
    if (warp_lane() == 0) release(at);
  }

 private:
  ptx::Mbarrier full_[Slots];
  ptx::Mbarrier empty_[Slots];
};

}  // namespace fatops::detail
