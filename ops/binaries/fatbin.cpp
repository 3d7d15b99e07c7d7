#include "binaries/fatbin.h"

#include <algorithm>

namespace fatops::detail {
namespace {

constexpr uint32_t kMagic = 0xBA55ED50;
constexpr size_t kContainerHeaderBytes = 16;
constexpr size_t kEntryHeaderBytes = 48;
constexpr uint16_t kPtxEntry = 1;
constexpr uint16_t kSassEntry = 2;
constexpr uint64_t kLz4Flag = 0x2000;
constexpr uint64_t kZstdFlag = 0x8000;
constexpr uint64_t kSpecificFlag = 0x100000;
constexpr uint64_t kFamilyFlag = 0x200000;
constexpr int kMaxArch = 9999;

struct Record {
  Bytes header;
  Bytes payload;
};

// Containers and entries both keep their payload's size at offset 8.
Record take_record(Bytes& rest, size_t header_bytes, size_t least_header_bytes) {
  if (header_bytes < least_header_bytes) {
    reject("a fatbin header must have at least ", least_header_bytes, " bytes, got ", header_bytes);
  }
  const Bytes header = rest.take(header_bytes);
  return {header, rest.take(header.read<uint64_t>(8))};
}

ImageCode code_of(const Record& entry, Image::Kind kind, uint64_t flags) {
  if ((flags & (kLz4Flag | kZstdFlag)) == 0) return {kind, entry.payload, std::nullopt, entry.payload.size};
  return {kind, entry.payload.slice(0, entry.header.read<uint32_t>(16)),
          (flags & kLz4Flag) != 0 ? Codec::lz4 : Codec::zstd, entry.header.read<uint64_t>(56)};
}

void read_entry(const Record& entry, Fatbin& fatbin) {
  const auto type = entry.header.read<uint16_t>(0);
  if (type != kPtxEntry && type != kSassEntry) {
    fatbin.has_other_entries = true;
    return;
  }
  const Image::Kind kind = type == kPtxEntry ? Image::Kind::ptx : Image::Kind::sass;
  const auto flags = entry.header.read<uint64_t>(40);
  ArchSuffix suffix = (flags & kFamilyFlag) != 0 ? ArchSuffix::family : ArchSuffix::none;
  if ((flags & kSpecificFlag) != 0) suffix = ArchSuffix::specific;
  fatbin.add({kind, entry.header.read<int32_t>(28), suffix});
  if (kind == Image::Kind::ptx) {
    const int version = entry.header.read<uint16_t>(26) * 10 + entry.header.read<uint16_t>(24);
    fatbin.ptx_version = std::max(fatbin.ptx_version, version);
  }
  const ImageCode code = code_of(entry, kind, flags);
  if (!fatbin.smallest || code.size < fatbin.smallest->size) fatbin.smallest = code;
}

}  // namespace

void Fatbin::add(const GpuImage& image) {
  if (image.arch < 1 || image.arch > kMaxArch) {
    reject("an image's architecture must be from 1 to ", kMaxArch, ", got ", image.arch);
  }
  const auto place = std::lower_bound(images.begin(), images.end(), image);
  if (place != images.end() && *place == image) return;
  if (images.size() == ImageList::kCapacity) {
    reject("a fatbin may hold at most ", ImageList::kCapacity, " different images, got more");
  }
  images.insert(place, image);
}

bool starts_with_fatbin(Bytes bytes) { return bytes.size >= sizeof(kMagic) && bytes.read<uint32_t>(0) == kMagic; }

// The magic number, version 1, and the header's size.
bool contains_fatbin(Bytes bytes) { return bytes.contains({"\x50\xed\x55\xba\x01\x00\x10\x00", 8}); }

std::vector<Fatbin> read_fatbins(Bytes section) {
  std::vector<Fatbin> fatbins;
  Bytes rest = section;
  while (true) {
    // The linker pads between fatbins.
    rest.take(std::min(rest.chars().find_first_not_of('\0'), rest.size));
    if (rest.size == 0) return fatbins;
    const size_t offset = section.size - rest.size;
    if (!starts_with_fatbin(rest)) reject("a fatbin must start at offset ", offset, ", got other bytes");
    if (fatbins.size() == kMaxFatbins) reject("a file may hold at most ", kMaxFatbins, " fatbins, got more");
    Fatbin& fatbin = fatbins.emplace_back();
    fatbin.offset = offset;
    Bytes entries = take_record(rest, rest.read<uint16_t>(6), kContainerHeaderBytes).payload;
    while (entries.size > 0) read_entry(take_record(entries, entries.read<uint32_t>(4), kEntryHeaderBytes), fatbin);
  }
}

Fatbin shared_by(const std::vector<Fatbin>& fatbins) {
  Fatbin shared = fatbins.at(0);
  for (const Fatbin& fatbin : fatbins) {
    const auto missing = [&](const GpuImage& image) {
      return !std::binary_search(fatbin.images.begin(), fatbin.images.end(), image);
    };
    shared.images.erase(std::remove_if(shared.images.begin(), shared.images.end(), missing), shared.images.end());
    shared.ptx_version = std::max(shared.ptx_version, fatbin.ptx_version);
  }
  return shared;
}

}  // namespace fatops::detail
