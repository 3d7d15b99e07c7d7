// A prefix sum over the threads of a block.
#pragma once

#include <cub/block/block_scan.cuh>

#include "core/cuda/launch.cuh"

namespace fatops::detail {

// Lives in shared memory.
template <int Threads>
class BlockSum {
  using Scan = CUB_NS_QUALIFIER::BlockScan<uint32_t, Threads, CUB_NS_QUALIFIER::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Sums {
    uint32_t before;
    uint32_t total;
  };

  // For the whole block. A barrier must come between one call and the next.
  __device__ __forceinline__ Sums of(uint32_t value) {
    Sums sums{};
    Scan(storage_).ExclusiveSum(value, sums.before, sums.total);
    return sums;
  }

 private:
  typename Scan::TempStorage storage_;
};

}  // namespace fatops::detail
