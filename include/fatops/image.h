// The image report: which compiled code runs an operator on a device, and why.
#pragma once

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops {

/// The operator families. Each has GPU modules of its own.
enum class Operator : int32_t {
  deform_attn,
  bias_act,
  upfirdn2d,
  sparse_conv,
  filtered_lrelu,
  flow_projection,
  filter_interpolation,
  correlation,
  boxes,
  points,
  deform_conv,
  modulated_conv2d,
};

/// The number of operator families.
constexpr int32_t kOperatorCount = 12;

/// One compiled form of the kernels.
struct Image {
  enum class Kind : int32_t {
    cpu,   ///< Host code for one instruction set.
    sass,  ///< GPU machine code.
    ptx,   ///< Compiled by the driver when it is loaded.
  };
  Kind kind = Kind::cpu;
  int32_t arch = 0;    ///< 90 for sm_90a and for compute_90; 0 on the CPU.
  char name[16] = {};  ///< "sm_90a", "compute_80", "avx2".
};

/// A set of images, SASS before PTX and by ascending architecture.
struct ImageList {
  static constexpr int32_t kCapacity = 64;
  int32_t count = 0;
  Image images[kCapacity];
};

/// The answer of `selected_image`.
struct ImageReport {
  Image image;
  char device_name[256] = {};
  char reason[512] = {};  ///< Why this image, as a sentence.
  ImageList present;      ///< Every image that the library holds for this kind of device.
};

/// Reports the image that runs `op` on `device`. For a GPU this asks the driver what it loaded and launches nothing.
/// With `Code::no_image`, `report->present` is still filled.
FATOPS_API Status selected_image(Operator op, Device device, ImageReport* report);

/// The number of GPUs that the driver shows: 0 with no driver, or in a build without CUDA. Initialises CUDA.
FATOPS_API int32_t cuda_device_count();

/// The library's version, such as "0.1.0".
FATOPS_API const char* version();

}  // namespace fatops
