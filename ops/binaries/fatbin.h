// Reads the list of images out of CUDA fatbins. NVIDIA does not document the layout; tests hold this to cuobjdump.
#pragma once

#include <optional>
#include <vector>

#include "binaries/bytes.h"
#include "binaries/decompress.h"
#include "binaries/gpu_image.h"

namespace fatops::detail {

// An image's cubin or PTX text, as it is stored.
struct ImageCode {
  Image::Kind kind;
  Bytes stored;
  std::optional<Codec> codec;
  size_t size;  // Once unpacked.
};

// The images of one translation unit, of which the driver loads one.
struct Fatbin {
  size_t offset = 0;                  // In its section.
  std::vector<GpuImage> images;       // Sorted and distinct.
  int ptx_version = 0;                // 88 for PTX ISA 8.8; 0 with no PTX.
  bool has_other_entries = false;     // Such as NVVM IR, which only the linker takes.
  std::optional<ImageCode> smallest;  // Every image has the same kernels, so this one can speak for all.

  void add(const GpuImage& image);
};

constexpr size_t kMaxFatbins = 100'000;  // PyTorch has some hundreds.

bool starts_with_fatbin(Bytes bytes);

// Whether the start of a fatbin's header occurs anywhere in bytes of an unknown format.
bool contains_fatbin(Bytes bytes);

// The fatbins in a `.nv_fatbin` section or a `.fatbin` file. Throws if the bytes are malformed.
std::vector<Fatbin> read_fatbins(Bytes section);

// The images that all of `fatbins` hold, and the newest PTX version among them.
Fatbin shared_by(const std::vector<Fatbin>& fatbins);

}  // namespace fatops::detail
