#include "core/gpu.h"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <iterator>
#include <memory>
#include <utility>

#include "binaries/fatbin.h"
#include "binaries/image_choice.h"
#include "core/checks.h"
#include "core/cuda/queue.h"
#include "core/cuda_error.h"

// The ends of this library's .nv_fatbin section, from cmake/fatbin_bounds.ld.
extern "C" const char fatops_fatbin_begin[], fatops_fatbin_end[];

namespace fatops::detail {
namespace {

constexpr int kMaxDevices = 64;

template <int32_t... Families>
constexpr std::array<const void* (*)(), kOperatorCount> markers_of(std::integer_sequence<int32_t, Families...>) {
  return {marker_kernel<static_cast<Operator>(Families)>...};
}
constexpr auto kMarkers = markers_of(std::make_integer_sequence<int32_t, kOperatorCount>());

// Looked up through the runtime, so that the library never links libcuda and loads on a machine without it.
template <typename Function>
void find_driver_function(const char* name, Function*& function) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  // Asking for the runtime's own version would fail on an older 12.x driver.
  check_cuda(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr), name);
#else
  check_cuda(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, nullptr), name);
#endif
  if (address == nullptr)
    fail(Code::no_image, explain_no_driver(own_images(), CUDART_VERSION, text("the driver lacks ", name)));
  function = reinterpret_cast<Function*>(address);
}

struct Driver {
  int devices = 0;
  CUresult (*get_context)(CUcontext*) = nullptr;
  CUresult (*set_context)(CUcontext) = nullptr;
  CUresult (*get_context_device)(CUdevice*) = nullptr;
  decltype(cuCtxGetId)* get_context_id = nullptr;
  decltype(cuLaunchKernelEx)* launch_kernel = nullptr;

  Driver() {
    if (const cudaError_t error = cudaGetDeviceCount(&devices); error != cudaSuccess) {
      int version = 0;
      cudaDriverGetVersion(&version);
      cudaGetLastError();
      fail(Code::no_image, explain_no_driver(own_images(), CUDART_VERSION,
                                             version == 0 ? "no NVIDIA driver is loaded" : cudaGetErrorString(error)));
    }
    find_driver_function("cuCtxGetCurrent", get_context);
    find_driver_function("cuCtxSetCurrent", set_context);
    find_driver_function("cuCtxGetDevice", get_context_device);
    find_driver_function("cuCtxGetId", get_context_id);
    find_driver_function("cuLaunchKernelEx", launch_kernel);
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

bool means_no_image(cudaError_t error) {
  return error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
         error == cudaErrorUnsupportedPtxVersion || error == cudaErrorJitCompilerNotFound ||
         error == cudaErrorJitCompilationDisabled || error == cudaErrorInvalidPtx ||
         error == cudaErrorInvalidKernelImage;
}

Gpu examine(Operator op, int device) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, device), "reading the device's properties");
  const char* force_ptx = std::getenv("CUDA_FORCE_PTX_JIT");
  const GpuFacts facts{properties.name, device, properties.major * 10 + properties.minor, own_images(),
                       force_ptx != nullptr && *force_ptx == '1'};

  cudaFuncAttributes marker{};
  const cudaError_t error = cudaFuncGetAttributes(&marker, kMarkers[static_cast<int>(op)]());
  if (means_no_image(error)) {
    cudaGetLastError();
    fail(Code::no_image, explain_no_image(facts, cudaGetErrorString(error)));
  }
  check_cuda(error, "loading the kernels");
  // Whole kilobytes are what the system reserves in a block.
  const auto suffix = static_cast<ArchSuffix>(marker.sharedSizeBytes % 1024 / kMarkerUnit - 1);
  const GpuImage image = identify_image(facts, marker.ptxVersion, suffix, marker.binaryVersion);
  return {image.to_public(), facts.name, explain_choice(facts, image), properties.multiProcessorCount,
          static_cast<int>(std::max(properties.sharedMemPerBlock, properties.sharedMemPerBlockOptin))};
}

}  // namespace

DeviceScope::DeviceScope(Device device) {
  if (!device.is_cuda()) return;
  const Driver& api = driver();
  expect_in_range("the CUDA device index", device.index, 0, std::min(api.devices, kMaxDevices) - 1);
  CUcontext current = nullptr;
  CUdevice current_device = -1;
  if (api.get_context(&current) == CUDA_SUCCESS && current != nullptr) api.get_context_device(&current_device);
  if (current_device == device.index) return;
  check_cuda(cudaSetDevice(device.index), "selecting the device");
  // CUDA would bind GPU 0 to such a thread at its next call anyway. Autograd's is one, and binding is slow.
  if (current == nullptr && device.index == 0) return;
  previous_ = current;
  driver_ = &api;
}

DeviceScope::~DeviceScope() {
  if (driver_ != nullptr) static_cast<const Driver*>(driver_)->set_context(static_cast<CUcontext>(previous_));
}

const Gpu& loaded_gpu(Operator op, int device) {
  static std::atomic<const Gpu*> cache[kMaxDevices][std::size(kMarkers)];
  std::atomic<const Gpu*>& slot = cache[device][static_cast<int>(op)];
  const Gpu* known = slot.load(std::memory_order_acquire);
  if (known != nullptr) return *known;
  auto fresh = std::make_unique<const Gpu>(examine(op, device));
  return slot.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

// Straight through the driver, which on an H200's host makes a small call from Python 1 to 2.6% quicker.
cudaError_t queue_kernel(const cudaLaunchConfig_t& config, const void* entry, void** arguments) {
  static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));
  struct Loaded {
    const void* entry;
    unsigned long long context;  // Unlike a context's address, its number is never used again.
    CUfunction function;
  };
  thread_local Loaded recent[251];
  const Driver& api = driver();
  Loaded wanted{entry, 0, nullptr};
  // The runtime's error codes have the driver's values.
  if (const CUresult result = api.get_context_id(nullptr, &wanted.context)) return static_cast<cudaError_t>(result);
  Loaded& loaded = recent[reinterpret_cast<uintptr_t>(entry) % std::size(recent)];
  if (loaded.entry != entry || loaded.context != wanted.context) {
    if (const cudaError_t error = cudaGetFuncBySymbol(&wanted.function, entry)) return error;
    loaded = wanted;
  }
  const CUlaunchConfig launch{config.gridDim.x,
                              config.gridDim.y,
                              config.gridDim.z,
                              config.blockDim.x,
                              config.blockDim.y,
                              config.blockDim.z,
                              static_cast<unsigned>(config.dynamicSmemBytes),
                              config.stream,
                              reinterpret_cast<CUlaunchAttribute*>(config.attrs),
                              config.numAttrs};
  return static_cast<cudaError_t>(api.launch_kernel(&launch, loaded.function, arguments, nullptr));
}

int launch_marker(Operator op) {
  const std::unique_ptr<void, cudaError_t (*)(void*)> memory(gpu_allocate(sizeof(int)), cudaFree);
  void* out = memory.get();
  void* arguments[] = {static_cast<void*>(&out)};
  int written = 0;
  gpu_copy(out, &written, sizeof(written), nullptr);
  check_cuda(cudaLaunchKernel(kMarkers[static_cast<int>(op)](), dim3(1), dim3(1), arguments, 0, nullptr),
             "launching the marker kernel");
  gpu_copy(&written, out, sizeof(written), nullptr);
  return written;
}

const std::vector<GpuImage>& own_images() {
  static const std::vector<GpuImage> common =
      shared_by(read_fatbins({fatops_fatbin_begin, static_cast<size_t>(fatops_fatbin_end - fatops_fatbin_begin)}))
          .images;
  return common;
}

int toolkit_version() { return CUDART_VERSION; }

int gpu_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

void* gpu_allocate(size_t bytes) {
  void* data = nullptr;
  check_cuda(cudaMalloc(&data, bytes), "allocating");
  return data;
}

void gpu_release(void* data) { check_cuda(cudaFree(data), "freeing"); }

void gpu_copy(void* to, const void* from, size_t bytes, void* stream) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)), "copying");
  gpu_synchronize(stream);
}

void gpu_synchronize(void* stream) {
  check_cuda(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for the stream");
}

}  // namespace fatops::detail
