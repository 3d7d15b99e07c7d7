// core/gpu.h for the described GPU.
#include "dry_device.h"

#include <cstring>

#include "base/error.h"
#include "core/numeric.h"

namespace fatops::launches {

detail::Gpu& described_gpu() {
  static detail::Gpu gpu{};
  return gpu;
}

}  // namespace fatops::launches

namespace fatops::detail {

DeviceScope::DeviceScope(Device) {}
DeviceScope::~DeviceScope() = default;

const Gpu& loaded_gpu(Operator, int) { return launches::described_gpu(); }
int launch_marker(Operator) { fail(Code::runtime_error, "a described GPU runs nothing"); }

const std::vector<GpuImage>& own_images() {
  static const std::vector<GpuImage> images{GpuImage::from_name(launches::described_gpu().image.name)};
  return images;
}

int toolkit_version() { return 0; }
int gpu_count() { return 1; }

// Addresses that no process maps, so that host code which reads an operand crashes.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 60;

void* gpu_allocate(size_t bytes) {
  static uintptr_t next = kFirstAddress;
  const uintptr_t address = next;
  next += round_up<uintptr_t>(bytes + 1, 256);
  return reinterpret_cast<void*>(address);
}

void gpu_release(void*) {}

// Only building a coordinate map reads a result, in which these bytes say that no point was bad.
void gpu_copy(void* to, const void*, size_t bytes, void*) {
  if (reinterpret_cast<uintptr_t>(to) < kFirstAddress) std::memset(to, 0xff, bytes);
}

void gpu_synchronize(void*) {}

}  // namespace fatops::detail
