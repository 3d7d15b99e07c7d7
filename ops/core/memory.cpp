#include "fatops/memory.h"

#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "core/gpu.h"

namespace fatops {

using namespace detail;

Status allocate(Device device, size_t bytes, void** data) {
  return guarded("allocate", [&] {
    if (data == nullptr) reject("data must point to a pointer, got null");
    const DeviceScope scope(device);
    *data = nullptr;
    if (bytes == 0) return;
    if (device.is_cuda()) {
      *data = gpu_allocate(bytes);
    } else if (posix_memalign(data, 256, bytes) != 0) {
      fail(Code::out_of_memory, "the host has no room for ", bytes, " bytes");
    }
  });
}

Status release(Device device, void* data) {
  return guarded("release", [&] {
    if (data == nullptr) return;
    const DeviceScope scope(device);
    device.is_cuda() ? gpu_release(data) : std::free(data);
  });
}

Status copy_bytes(void* to, Device to_device, const void* from, Device from_device, size_t bytes, void* stream) {
  return guarded("copy_bytes", [&] {
    if (bytes == 0) return;
    if (to == nullptr || from == nullptr) reject("to and from must point to ", bytes, " bytes, got a null pointer");
    const Device device = from_device.is_cuda() ? from_device : to_device;
    const DeviceScope scope(device);
    if (device.is_cuda()) return gpu_copy(to, from, bytes, stream);
    std::memcpy(to, from, bytes);
  });
}

Status synchronize(Device device, void* stream) {
  return guarded("synchronize", [&] {
    const DeviceScope scope(device);
    if (device.is_cuda()) gpu_synchronize(stream);
  });
}

}  // namespace fatops
