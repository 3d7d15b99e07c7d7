// One compiled form of GPU code, and its name.
#pragma once

#include <string>
#include <vector>

#include "fatops/image.h"

namespace fatops::detail {

enum class ArchSuffix : int { none, specific, family };  // sm_90, sm_90a, sm_100f
constexpr int kArchSuffixes = 3;

struct GpuImage {
  Image::Kind kind;
  int arch;
  ArchSuffix suffix;

  static GpuImage from_name(const char* name);
  std::string name() const;
  Image to_public() const;
  bool operator==(const GpuImage& other) const;
  bool operator<(const GpuImage& other) const;
};

ImageList to_public(const std::vector<GpuImage>& images);

}  // namespace fatops::detail
