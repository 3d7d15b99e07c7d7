// Launching kernels, and what a kernel knows about its own image.
#pragma once

#include <cuda_runtime.h>

#include <utility>

#include "core/call.h"
#include "core/cuda/ptx.cuh"
#include "core/cuda/queue.h"
#include "core/cuda_error.h"

// The architecture of the image being compiled; 0 in the host pass.
#ifdef __CUDA_ARCH__
#define FATOPS_ARCH (__CUDA_ARCH__ / 10)
#else
#define FATOPS_ARCH 0
#endif

// Lets a kernel index or point into a parameter without copying it to local memory.
#if FATOPS_ARCH >= 70
#define FATOPS_GRID_CONSTANT __grid_constant__
#else
#define FATOPS_GRID_CONSTANT
#endif

namespace fatops::detail {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffU;

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  bool uses_pdl = false;

  // Programmatic dependent launch (PDL): the kernel may start before the previous one of the same call has ended, which
  // saves a microsecond or two. Its threads must call `pdl_wait` before they use what that one writes, and at least
  // before they end, so that whatever comes next in the stream still follows both.
  Grid with_pdl(bool wanted = true) const { return {blocks, threads, shared_bytes, wanted}; }
};

constexpr int kPdlArch = 90;

__device__ __forceinline__ void pdl_wait() {
  if constexpr (FATOPS_ARCH >= kPdlArch) ptx::wait_for_previous_grid();
}

// Lets a dependent kernel take the multiprocessors that this one leaves, once all its blocks have said so or ended.
__device__ __forceinline__ void pdl_launch_dependents() {
  if constexpr (FATOPS_ARCH >= kPdlArch) ptx::let_next_grid_start();
}

// Launches each kernel of a call as a dependent of the one before it. The first waits for all that preceded the call.
class PdlChain {
 public:
  Grid next(Grid grid) { return grid.blocks > 0 ? grid.with_pdl(std::exchange(has_begun_, true)) : grid; }

 private:
  bool has_begun_ = false;
};

// One thread for each of `items`.
inline Grid grid_for(int64_t items, int threads) { return {ceil_div(items, threads), threads}; }

__device__ __forceinline__ int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int block_size() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int block_thread() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int block_warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
__device__ __forceinline__ int warp_lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ unsigned lanes_before() { return (1U << warp_lane()) - 1; }

// 0 <= index < size, in one comparison. `size` is at least 0.
__device__ __forceinline__ bool within(int index, int size) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(size);
}

// The memory that `Grid::shared_bytes` asked for.
template <typename T>
__device__ __forceinline__ T* dynamic_shared() {
  return static_cast<T*>(ptx::dynamic_shared());
}

inline cudaStream_t stream_of(const Call& call) { return static_cast<cudaStream_t>(call.stream()); }

// Graphs can hold programmatic dependent launches from CUDA 12.3.
inline bool supports_pdl(const Gpu& gpu) {
  static const int driver = [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
  }();
  return gpu.image.arch >= kPdlArch && driver >= 12030;
}

// Raises a kernel's dynamic shared-memory limit to the most that fits, so that two threads cannot lower each other's.
// Asking the driver takes half as long as a launch, so each thread caches its last kernels. Returns true on a cache
// hit.
inline bool allow_most_shared_bytes(const void* entry, const Gpu& gpu, bool uses_cache) {
  constexpr size_t kSlots = 61;
  static thread_local std::pair<const void*, const Gpu*> allowed[kSlots];
  auto& slot = allowed[reinterpret_cast<uintptr_t>(entry) % kSlots];
  if (uses_cache && slot == std::pair{entry, &gpu}) return true;
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, entry), "reading a kernel's attributes");
  const int limit = gpu.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes < limit) {
    check_cuda(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
               "raising a kernel's shared-memory limit");
  }
  slot = {entry, &gpu};
  return false;
}

// Queues `kernel` on the call's stream and throws if that fails. An empty grid launches nothing.
template <typename... Parameters>
void launch(const Call& call, void (*kernel)(Parameters...), Grid grid, std::common_type_t<Parameters>... arguments) {
  constexpr size_t kSharedWithoutOptIn = size_t{48} * 1024;
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) reject("the operands must fit a grid of 2^31 blocks, got ", grid.blocks, " blocks");
  const auto* entry = reinterpret_cast<const void*>(kernel);
  void* pointers[] = {static_cast<void*>(&arguments)...};
  cudaLaunchAttribute pdl{};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = grid.uses_pdl && supports_pdl(call.gpu()) ? 1 : 0;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), grid.shared_bytes, stream_of(call), &pdl,
                                  attributes};
  const bool was_cached =
      grid.shared_bytes > kSharedWithoutOptIn / 2 && allow_most_shared_bytes(entry, call.gpu(), true);
  cudaError_t error = queue_kernel(config, entry, pointers);
  if (error == cudaErrorInvalidValue && was_cached) {  // A new context starts with the low limit.
    allow_most_shared_bytes(entry, call.gpu(), false);
    error = queue_kernel(config, entry, pointers);
  }
  check_cuda(error, "launching a kernel");
}

inline void fill_bytes(const Call& call, void* data, int value, int64_t bytes) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(data, value, bytes, stream_of(call)), "filling an array");
}

}  // namespace fatops::detail
