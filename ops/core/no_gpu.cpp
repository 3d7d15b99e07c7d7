// gpu.h for a build without CUDA.
#include "base/error.h"
#include "core/gpu.h"

namespace fatops::detail {
namespace {

[[noreturn]] void fail_without_cuda() {
  fail(Code::no_image, "this build has no GPU image. Install the release wheel, or rebuild with nvcc 12 or later on ",
       "the path and FATOPS_CUDA_ARCHS=native.");
}

}  // namespace

DeviceScope::DeviceScope(Device device) {
  if (device.is_cuda()) fail_without_cuda();
}

DeviceScope::~DeviceScope() = default;

const Gpu& loaded_gpu(Operator, int) { fail_without_cuda(); }

int launch_marker(Operator) { fail_without_cuda(); }

const std::vector<GpuImage>& own_images() {
  static const std::vector<GpuImage> none;
  return none;
}

int toolkit_version() { return 0; }

int gpu_count() { return 0; }
void* gpu_allocate(size_t) { fail_without_cuda(); }
void gpu_release(void*) { fail_without_cuda(); }
void gpu_copy(void*, const void*, size_t, void*) { fail_without_cuda(); }
void gpu_synchronize(void*) { fail_without_cuda(); }

}  // namespace fatops::detail
