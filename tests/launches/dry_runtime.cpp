// The part of the CUDA runtime that nvcc's host code, the launchers and CUB call.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include "core/cuda/queue.h"
#include "dry_device.h"

namespace fatops::launches {
namespace {

struct Kernel {
  std::string name;
  bool opted_in = false;
};

// Kernels register themselves before main.
std::map<const void*, Kernel>& kernels() {
  static std::map<const void*, Kernel> registered;
  return registered;
}

std::set<std::tuple<unsigned, size_t, bool, std::string>> seen;

std::tuple<dim3, dim3, size_t, cudaStream_t>& pushed() {
  static std::tuple<dim3, dim3, size_t, cudaStream_t> configuration;
  return configuration;
}

}  // namespace

void print_launches() {
  for (const auto& [threads, shared_bytes, opted_in, name] : seen) {
    std::printf("%u %zu %d %s\n", threads, shared_bytes, opted_in ? 1 : 0, name.c_str());
  }
}

}  // namespace fatops::launches

using namespace fatops::launches;

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): nvcc chooses these names.
extern "C" {

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* entry, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*,
                            int*) {
  kernels()[entry].name = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed() = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  std::tie(*grid, *block, *shared_bytes, *stream) = pushed();
  return cudaSuccess;
}

// From CUDA 13, nvcc launches through a handle. Here that is the kernel's entry itself.
cudaError_t __cudaGetKernel(const void** handle, const void* entry) {
  *handle = entry;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(handle, grid, block, arguments, shared_bytes, stream);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

cudaError_t cudaLaunchKernel(const void* func, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t) {
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y * grid.z != 1) return cudaErrorInvalidConfiguration;
  const Kernel& kernel = kernels().at(func);
  seen.emplace(block.x * block.y * block.z, shared, kernel.opted_in, kernel.name);
  return cudaSuccess;
}

cudaError_t fatops::detail::queue_kernel(const cudaLaunchConfig_t& config, const void* entry, void** arguments) {
  if (config.numAttrs > 0 && described_gpu().image.arch < 90) return cudaErrorNotSupported;
  return cudaLaunchKernel(entry, config.gridDim, config.blockDim, arguments, config.dynamicSmemBytes, config.stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func, void** args) {
  return fatops::detail::queue_kernel(*config, func, args);
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {  // NOLINT(readability-identifier-naming)
  *driverVersion = CUDART_VERSION;
  return cudaSuccess;
}

// The limit on dynamic shared memory reads as 0, so whoever may need more raises it.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = described_gpu().image.arch;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute, int) {
  kernels().at(func).opted_in = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = described_gpu().multiprocessors; return cudaSuccess;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; return cudaSuccess;
    default: return cudaErrorNotSupported;
  }
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t) { return cudaSuccess; }

const char* cudaGetErrorName(cudaError_t) { return "described"; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "the grid is empty or too large" : "the described GPU lacks this";
}
