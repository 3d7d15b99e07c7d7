// What the rest of the library needs from CUDA, with no CUDA header. gpu.cpp implements it, or no_gpu.cpp.
#pragma once

#include <string>
#include <vector>

#include "binaries/gpu_image.h"
#include "fatops/image.h"

namespace fatops::detail {

constexpr bool kHasCuda = FATOPS_HAS_CUDA;

// A device, with the image of one operator that the driver loaded on it.
struct Gpu {
  Image image;
  std::string name;
  std::string reason;
  int multiprocessors;
  int shared_bytes_per_block;  // With the opt-in.
};

// Makes a GPU current and puts the thread's previous driver context back afterwards, a null one included. Restoring
// with cudaSetDevice would open a context on GPU 0 in every process of a multi-GPU job. Does nothing for the CPU.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void* previous_ = nullptr;
  const void* driver_ = nullptr;  // Set if the context was switched.
};

// Needs a DeviceScope. Cached after the first call, which launches nothing and so is safe during graph capture.
// Throws Code::no_image with the GPU, the images present and the remedy.
const Gpu& loaded_gpu(Operator op, int device);

// Needs a DeviceScope. Runs the operator's marker kernel, and returns what it wrote: its static shared size.
int launch_marker(Operator op);

// The images that every fatbin of this library holds.
const std::vector<GpuImage>& own_images();

int toolkit_version();
int gpu_count();

// These need a DeviceScope.
void* gpu_allocate(size_t bytes);
void gpu_release(void* data);
void gpu_copy(void* to, const void* from, size_t bytes, void* stream);
void gpu_synchronize(void* stream);

// The marker kernel's static shared size is (1 + its image's suffix) * kMarkerUnit. See core/cuda/marker.cuh.
constexpr int kMarkerUnit = 16;
template <Operator Op>
const void* marker_kernel();

}  // namespace fatops::detail
