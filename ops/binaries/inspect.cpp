// Finds the fatbins in anyone's binary, and tells which of them hold kernels.
#include "fatops/inspect.h"

#include <algorithm>
#include <set>

#include "binaries/archive.h"
#include "binaries/coff_file.h"
#include "binaries/elf_file.h"
#include "binaries/fatbin.h"
#include "binaries/image_choice.h"

namespace fatops {
namespace {

using namespace detail;

constexpr int kMaxArchiveDepth = 4;
// Unpacking serves only to excuse a fatbin that has no kernel, and those are small.
constexpr size_t kMaxUnpackedImage = size_t{1} << 20;
constexpr size_t kMaxUnpackedInAll = size_t{1} << 30;
constexpr uint16_t kCudaMachine = 190;  // EM_CUDA, which glibc 2.17 lacks.

// What the host code hands to the CUDA runtime for each fatbin, in `.nvFatBinSegment`.
struct FatbinWrapper {
  static constexpr uint32_t kDeviceLinked = 2;
  uint32_t magic;
  uint32_t version;
  uint64_t address;
  uint64_t linked_from;
};

GpuImage image_of_cubin(const ElfFile& cubin) {
  const uint32_t flags = cubin.header().e_flags;
  const bool old_layout = cubin.header().e_ident[EI_ABIVERSION] < 8;
  const auto arch = static_cast<int>((old_layout ? flags : flags >> 8) & 0xff);
  // CUDA 13 leaves the suffix out of the flags, but records the assembler's command line.
  const Bytes command = cubin.section(".note.nv.tkinfo").bytes;
  const auto built_as = [&](ArchSuffix suffix) {
    return command.contains("-arch " + GpuImage{Image::Kind::sass, arch, suffix}.name());
  };
  ArchSuffix suffix = built_as(ArchSuffix::family) ? ArchSuffix::family : ArchSuffix::none;
  if ((flags & (old_layout ? 0x800 : 0x8)) != 0 || built_as(ArchSuffix::specific)) suffix = ArchSuffix::specific;
  return {Image::Kind::sass, arch, suffix};
}

std::set<uint64_t> device_linked_addresses(Bytes wrappers) {
  std::set<uint64_t> addresses;
  for (Bytes rest = wrappers; rest.size >= sizeof(FatbinWrapper);) {
    const auto wrapper = rest.take(sizeof(FatbinWrapper)).read<FatbinWrapper>(0);
    if (wrapper.version == FatbinWrapper::kDeviceLinked) addresses.insert(wrapper.address);
  }
  return addresses;
}

class Walker {
 public:
  Walker(FatbinVisitor visit, void* user) : visit_(visit), user_(user) {}

  // False if the format is unknown.
  bool read(Bytes file, int depth) {
    if (starts_with_fatbin(file)) {
      report(read_fatbins(file));
    } else if (ElfFile::recognises(file)) {
      read_elf(ElfFile(file), file);
    } else if (CoffFile::recognises(file)) {
      read_host_code(CoffFile(file));
    } else if (is_archive(file)) {
      if (depth == kMaxArchiveDepth) reject("archives may be nested ", kMaxArchiveDepth, " deep, got deeper ones");
      for_each_member(file, [&](Bytes member) {
        if (!read(member, depth + 1) && contains_fatbin(member)) {
          reject("a member that holds GPU code must be a 64-bit ELF or a COFF object, got another format");
        }
      });
    } else {
      return false;
    }
    return true;
  }

 private:
  void read_elf(const ElfFile& elf, Bytes file) {
    if (elf.header().e_machine == kCudaMachine) {
      Fatbin cubin;
      cubin.add(image_of_cubin(elf));
      cubin.smallest = {Image::Kind::sass, file, std::nullopt, file.size};
      return report({cubin});
    }
    read_host_code(elf);
  }

  template <typename File>
  void read_host_code(const File& file) {
    const Section section = file.section(".nv_fatbin");
    std::vector<Fatbin> fatbins = read_fatbins(section.bytes);
    const std::vector<Fatbin> relocatable = read_fatbins(file.section("__nv_relfatbin").bytes);
    if (file.is_object() || fatbins.empty()) {
      report(relocatable);
    } else if (!relocatable.empty()) {
      // The device link keeps only SASS. For another GPU, the driver links again from the PTX of the inputs.
      const Fatbin inputs = shared_by(relocatable);
      const std::set<uint64_t> linked = device_linked_addresses(file.section(".nvFatBinSegment").bytes);
      for (Fatbin& fatbin : fatbins) {
        if (linked.count(section.address + fatbin.offset) != 0) add_ptx(inputs, fatbin);
      }
    }
    report(fatbins);
  }

  static void add_ptx(const Fatbin& from, Fatbin& to) {
    for (const GpuImage& image : from.images) {
      if (image.kind != Image::Kind::ptx) continue;
      to.add(image);
      to.ptx_version = from.ptx_version;
    }
  }

  void report(const std::vector<Fatbin>& fatbins) {
    for (const Fatbin& fatbin : fatbins) {
      if (++reported_ > kMaxFatbins) reject("a file may hold at most ", kMaxFatbins, " fatbins, got more");
      visit_({to_public(fatbin.images), fatbin.ptx_version, may_have_kernels(fatbin)}, user_);
    }
  }

  bool may_have_kernels(const Fatbin& fatbin) {
    if (!fatbin.smallest) return fatbin.has_other_entries;
    const ImageCode& code = *fatbin.smallest;
    if (!code.codec) return may_have_kernels(code.kind, code.stored);
    if (std::max(code.size, code.stored.size) > kMaxUnpackedImage || unpacked_ > kMaxUnpackedInAll) return true;
    unpacked_ += code.size;
    const std::optional<std::string> plain = decompress(*code.codec, code.stored, code.size);
    return !plain || may_have_kernels(code.kind, {plain->data(), plain->size()});
  }

  // Vendors scramble some images, and those count as having kernels.
  static bool may_have_kernels(Image::Kind kind, Bytes code) {
    if (kind == Image::Kind::ptx) return !code.contains(".version") || code.contains(".entry");
    return !ElfFile::recognises(code) || ElfFile(code).has_kernels();
  }

  FatbinVisitor visit_;
  void* user_;
  size_t reported_ = 0;
  size_t unpacked_ = 0;
};

Bytes checked_bytes(const void* file, size_t size, bool has_visitor) {
  if (file == nullptr && size > 0) reject("file must point to ", size, " bytes, got null");
  if (!has_visitor) reject("visit must be a function, got null");
  return {static_cast<const char*>(file), size};
}

}  // namespace

Status for_each_fatbin(const void* file, size_t size, FatbinVisitor visit, void* user) {
  return guarded("for_each_fatbin", [&] {
    if (Walker(visit, user).read(checked_bytes(file, size, visit != nullptr), 0)) return;
    reject("the file must be a 64-bit ELF file, a Windows binary, a static library or a fatbin, got ",
           size == 0 ? "an empty one" : "another format");
  });
}

Status for_each_needed_library(const void* file, size_t size, LibraryVisitor visit, void* user) {
  return guarded("for_each_needed_library", [&] {
    const Bytes bytes = checked_bytes(file, size, visit != nullptr);
    if (!ElfFile::recognises(bytes)) reject("the file must be a 64-bit ELF file, got another format");
    for (const std::string& name : ElfFile(bytes).needed_libraries()) visit(name.c_str(), user);
  });
}

Status choose_image(const char* const* names, int32_t count, int32_t capability, int32_t* index) {
  return guarded("choose_image", [&] {
    if (index == nullptr) reject("index must point to an int32_t, got null");
    if (count < 0) reject("count must be at least 0, got ", count);
    std::vector<GpuImage> images;
    for (int32_t position = 0; position < count; ++position) {
      if (names == nullptr || names[position] == nullptr) reject("names must hold ", count, " strings, got null");
      images.push_back(GpuImage::from_name(names[position]));
    }
    *index = drivers_choice(images, capability);
  });
}

}  // namespace fatops
