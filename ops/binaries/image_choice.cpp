#include "binaries/image_choice.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"

namespace fatops::detail {
namespace {

constexpr int kOldestArch = 50;
constexpr int kJetsonArchs[] = {32, 53, 62, 72, 87, 101, 110};

bool is_jetson(int arch) { return std::count(std::begin(kJetsonArchs), std::end(kJetsonArchs), arch) > 0; }

bool fits(const GpuImage& image, int capability) {
  if (image.suffix == ArchSuffix::specific) return image.arch == capability;
  // NVIDIA promises binary compatibility only among desktop GPUs, so a Jetson is a family of its own.
  const bool same_family =
      is_jetson(image.arch) || is_jetson(capability) ? image.arch == capability : image.arch / 10 == capability / 10;
  const bool any_family = image.kind == Image::Kind::ptx && image.suffix == ArchSuffix::none;
  return image.arch <= capability && (same_family || any_family);
}

std::string list_images(const std::vector<GpuImage>& images) {
  std::string list;
  for (const GpuImage& image : images) list += text(list.empty() ? "" : ", ", image.name());
  return list;
}

std::string capability_text(const GpuFacts& gpu) {
  return text("compute capability ", gpu.capability / 10, ".", gpu.capability % 10);
}

}  // namespace

int drivers_choice(const std::vector<GpuImage>& images, int capability) {
  const auto rank = [&](const GpuImage& image) {
    return std::tuple(fits(image, capability), image.kind == Image::Kind::sass, image.arch,
                      image.suffix == ArchSuffix::specific, image.suffix);
  };
  const auto best = std::max_element(images.begin(), images.end(),
                                     [&](const GpuImage& a, const GpuImage& b) { return rank(a) < rank(b); });
  return best != images.end() && fits(*best, capability) ? static_cast<int>(best - images.begin()) : -1;
}

GpuImage identify_image(const GpuFacts& gpu, int source_arch, ArchSuffix suffix, int binary_arch) {
  // sm_90 SASS and compute_90 PTX look alike once loaded; the driver takes the SASS if there is one.
  const GpuImage sass{Image::Kind::sass, binary_arch, suffix};
  const bool has_sass = std::find(gpu.present.begin(), gpu.present.end(), sass) != gpu.present.end();
  if (has_sass && !gpu.ptx_forced && source_arch == binary_arch) return sass;
  return {Image::Kind::ptx, source_arch, suffix};
}

std::string explain_choice(const GpuFacts& gpu, const GpuImage& chosen) {
  if (chosen.kind == Image::Kind::sass) {
    return text(chosen.arch == gpu.capability
                    ? "machine code built for this GPU's "
                    : "the newest machine code of the same major version that fits this GPU's ",
                capability_text(gpu));
  }
  return text(gpu.ptx_forced ? "CUDA_FORCE_PTX_JIT is set" : "no machine code fits " + capability_text(gpu),
              ", so the driver compiled the newest PTX that fits");
}

std::string explain_no_image(const GpuFacts& gpu, const std::string& driver_error) {
  std::string remedy = text("Install the release wheel, or rebuild with FATOPS_CUDA_ARCHS=", gpu.capability, ".");
  if (gpu.capability < kOldestArch) {
    remedy = "fatops needs compute capability 5.0 or later: use CPU arrays on this machine.";
  } else if (drivers_choice(gpu.present, gpu.capability) >= 0) {
    remedy = text("An image fits but the driver did not load it: update the driver, unset CUDA_FORCE_PTX_JIT and ",
                  "CUDA_DISABLE_PTX_JIT, or rebuild with FATOPS_CUDA_ARCHS=", gpu.capability, ".");
  }
  return text("no image runs on cuda:", gpu.index, " (", gpu.name, ", ", capability_text(gpu), "): ", driver_error,
              ". Images present: ", list_images(gpu.present), ". ", remedy);
}

std::string explain_no_driver(const std::vector<GpuImage>& present, int toolkit_version,
                              const std::string& driver_error) {
  return text("no GPU can be used: ", driver_error, ". Images present: ", list_images(present),
              ". Check that nvidia-smi lists a GPU, with driver ", toolkit_version < 13000 ? 525 : 580,
              " or later, or use CPU arrays.");
}

}  // namespace fatops::detail
