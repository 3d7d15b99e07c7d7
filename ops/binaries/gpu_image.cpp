#include "binaries/gpu_image.h"

#include <charconv>
#include <string_view>
#include <tuple>

#include "base/error.h"

namespace fatops::detail {

GpuImage GpuImage::from_name(const char* name) {
  const std::string_view whole = name;
  int arch = 0;
  std::from_chars(name + (whole.find('_') + 1), name + whole.size(), arch);
  for (const Image::Kind kind : {Image::Kind::sass, Image::Kind::ptx}) {
    for (int suffix = 0; suffix < kArchSuffixes; ++suffix) {
      const GpuImage image{kind, arch, static_cast<ArchSuffix>(suffix)};
      if (arch > 0 && image.name() == whole) return image;
    }
  }
  reject("an image must be named like sm_86, sm_90a or compute_80, got '", name, "'");
}

std::string GpuImage::name() const {
  constexpr const char* kSuffixes[kArchSuffixes] = {"", "a", "f"};
  return text(kind == Image::Kind::ptx ? "compute_" : "sm_", arch, kSuffixes[static_cast<int>(suffix)]);
}

Image GpuImage::to_public() const {
  Image image{kind, arch};
  copy_text(name().c_str(), image.name, sizeof(image.name));
  return image;
}

bool GpuImage::operator==(const GpuImage& other) const { return !(*this < other) && !(other < *this); }

bool GpuImage::operator<(const GpuImage& other) const {
  return std::tie(kind, arch, suffix) < std::tie(other.kind, other.arch, other.suffix);
}

ImageList to_public(const std::vector<GpuImage>& images) {
  ImageList list;
  for (const GpuImage& image : images) list.images[list.count++] = image.to_public();
  return list;
}

}  // namespace fatops::detail
