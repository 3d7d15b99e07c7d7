// The emulated device: core/gpu.h and CUDA's host API, over the heap. All work is done before a call returns.
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "block.h"
#include "core/checks.h"
#include "core/gpu.h"
#include "cuda_runtime.h"

namespace fatops::emulator {
namespace {

struct Model {
  int arch;
  int multiprocessors;
  int shared_kilobytes;  // For a block, with the opt-in.
};

// GTX 750 Ti, T4, A100 and H100.
constexpr Model kModels[] = {{50, 5, 48}, {75, 40, 64}, {80, 108, 163}, {90, 132, 227}};
constexpr Model kModel = [] {
  for (const Model& model : kModels) {
    if (model.arch == FATOPS_EMULATED_ARCH) return model;
  }
  return Model{};
}();
constexpr int kMaxSharedBytes = kModel.shared_kilobytes * 1024;
constexpr int kSharedWithoutOptIn = 48 * 1024;
constexpr unsigned kMaxThreads = 1024;

// Shared memory and the built-in indices are static, so only one kernel can run.
std::recursive_mutex device_mutex;

int static_shared_bytes(const void* kernel) { return static_cast<int>(kernel_at(kernel).static_shared_bytes); }

int& dynamic_shared_limit(const void* kernel) {
  static std::map<const void*, int> limits;
  return limits.try_emplace(kernel, kSharedWithoutOptIn - static_shared_bytes(kernel)).first->second;
}

bool runs_in_reverse() {
  const char* variable = std::getenv("FATOPS_EMULATED_ORDER");
  const std::string order = variable != nullptr ? variable : "forward";
  if (order != "forward" && order != "reverse") {
    detail::reject("FATOPS_EMULATED_ORDER must be forward or reverse, got '", order, "'");
  }
  return order == "reverse";
}

// For tests/release/test_launch_limits.py, which checks that the tests leave no kernel out.
void list_launched(const Kernel& kernel) {
  static const char* const path = std::getenv("FATOPS_EMULATED_LAUNCHES");
  static std::set<const Kernel*> listed;
  if (path != nullptr && listed.insert(&kernel).second) std::ofstream(path, std::ios::app) << kernel.name << '\n';
}

}  // namespace

cudaError_t run_grid(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                     const std::function<void()>& body) {
  const std::scoped_lock lock(device_mutex);
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  if (threads == 0 || threads > kMaxThreads || block.z > 64 || blocks == 0 || grid.x > INT32_MAX ||
      std::max(grid.y, grid.z) > UINT16_MAX) {
    return cudaErrorInvalidConfiguration;
  }
  const int limit = dynamic_shared_limit(kernel);
  if (limit < 0 || shared_bytes > static_cast<size_t>(limit)) return cudaErrorInvalidValue;

  const std::unique_ptr<void, void (*)(void*)> shared(shared_bytes > 0 ? detail::gpu_allocate(shared_bytes) : nullptr,
                                                      detail::gpu_release);
  const Launch launch{kernel_at(kernel), body, {shared.get(), shared_bytes}, runs_in_reverse()};
  list_launched(kernel_at(kernel));
  gridDim = grid;
  blockDim = block;
  for (uint64_t step = 0; step < blocks; ++step) {
    const uint64_t index = launch.reversed ? blocks - 1 - step : step;
    blockIdx = dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
    run_block(launch);
  }
  return cudaSuccess;
}

}  // namespace fatops::emulator

using namespace fatops::emulator;

const char* cudaGetErrorName(cudaError_t) { return "emulated"; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "the block or the grid is too large, or empty"
                                                : "the kernel needs more shared memory than it may have";
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  const std::scoped_lock lock(device_mutex);
  *attributes = {kernel_at(kernel).static_shared_bytes, dynamic_shared_limit(kernel)};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int value) {
  const std::scoped_lock lock(device_mutex);
  if (value < 0 || value > kMaxSharedBytes - static_shared_bytes(kernel)) return cudaErrorInvalidValue;
  dynamic_shared_limit(kernel) = value;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  std::memset(data, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

namespace fatops::detail {

DeviceScope::DeviceScope(Device device) {
  if (device.is_cuda()) expect_in_range("the CUDA device index", device.index, 0, 0);
}

DeviceScope::~DeviceScope() = default;

const Gpu& loaded_gpu(Operator, int) {
  static const Gpu gpu{own_images()[0].to_public(), text("emulated sm_", kModel.arch),
                       "the kernels are emulated on the CPU", kModel.multiprocessors, kMaxSharedBytes};
  return gpu;
}

const std::vector<GpuImage>& own_images() {
  static const std::vector<GpuImage> images{
      {Image::Kind::sass, kModel.arch, kModel.arch == 90 ? ArchSuffix::specific : ArchSuffix::none}};
  return images;
}

int launch_marker(Operator) { fail(Code::runtime_error, "the emulator does not run the marker kernels"); }

int toolkit_version() { return 0; }
int gpu_count() { return 1; }

void* gpu_allocate(size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, 256, bytes) != 0) fail(Code::out_of_memory, "the host has no room for ", bytes, " bytes");
  poison(data, bytes);
  return data;
}

void gpu_release(void* data) { std::free(data); }
void gpu_copy(void* to, const void* from, size_t bytes, void*) { std::memcpy(to, from, bytes); }
void gpu_synchronize(void*) {}

}  // namespace fatops::detail
