// Described GPUs, for plans to choose on.
#pragma once

#include "core/gpu.h"

namespace fatops::detail::cards {

inline Gpu described(const char* image, int multiprocessors, int shared_kilobytes) {
  return {GpuImage::from_name(image).to_public(), "described", "described", multiprocessors, shared_kilobytes * 1024};
}

inline Gpu gtx980() { return described("sm_52", 16, 48); }
inline Gpu v100() { return described("sm_70", 80, 96); }
inline Gpu t4() { return described("sm_75", 40, 64); }
inline Gpu a100() { return described("sm_80", 108, 163); }
inline Gpu h100() { return described("sm_90a", 132, 227); }
inline Gpu rtx5090() { return described("sm_120", 170, 99); }

}  // namespace fatops::detail::cards
