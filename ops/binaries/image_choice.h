// Names and explains the driver's choice of image from gathered facts. It calls no CUDA function.
#pragma once

#include <string>
#include <vector>

#include "binaries/gpu_image.h"

namespace fatops::detail {

struct GpuFacts {
  std::string name;
  int index;
  int capability;  // 86 for 8.6.
  std::vector<GpuImage> present;
  bool ptx_forced;  // By CUDA_FORCE_PTX_JIT.
};

// The index of the image that the driver takes for a GPU of `capability`, or -1 if none fits.
int drivers_choice(const std::vector<GpuImage>& images, int capability);

// The image that was loaded, given the architecture that its code was compiled for and the one that it now has.
GpuImage identify_image(const GpuFacts& gpu, int source_arch, ArchSuffix suffix, int binary_arch);

std::string explain_choice(const GpuFacts& gpu, const GpuImage& chosen);

// Why nothing runs, and the remedy. `driver_error` is the driver's own text.
std::string explain_no_image(const GpuFacts& gpu, const std::string& driver_error);
std::string explain_no_driver(const std::vector<GpuImage>& present, int toolkit_version,
                              const std::string& driver_error);

}  // namespace fatops::detail
