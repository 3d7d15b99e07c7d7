// CUDA C++ for a host compiler. Every kernel file starts with this header, as it does under nvcc.
#pragma once

#include <utility>

#include "cuda_runtime_api.h"
#include "emulator/arithmetic.h"
#include "emulator/collectives.h"
#include "emulator/memory.h"
#include "emulator/vectors.h"

#define __host__
#define __device__
#define __constant__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ::fatops::emulator::require(condition, "an assumption must hold")
// Blocks run one after another, so they can all use the same storage. static_shared.cpp looks for the tags.
#define __global__ __attribute__((abi_tag("kernel")))
#define __shared__ static __attribute__((used, abi_tag("shared")))

inline dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = fatops::emulator::kLanes;

inline void __trap() { fatops::emulator::fault("a kernel must not trap"); }

namespace fatops::emulator {

template <typename... Parameters, size_t... Index>
void call_kernel(void (*kernel)(Parameters...), [[maybe_unused]] void** arguments, std::index_sequence<Index...>) {
  kernel(*static_cast<Parameters*>(arguments[Index])...);
}

template <typename... Parameters>
cudaError_t launch_kernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments, size_t shared_bytes) {
  return run_grid(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes,
                  [=] { call_kernel(kernel, arguments, std::index_sequence_for<Parameters...>{}); });
}

}  // namespace fatops::emulator
