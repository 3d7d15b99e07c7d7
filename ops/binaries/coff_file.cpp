#include "binaries/coff_file.h"

#include <algorithm>
#include <charconv>

namespace fatops::detail {
namespace {

using namespace std::string_view_literals;

struct FileHeader {
  uint16_t machine;
  uint16_t sections;
  uint32_t time;
  uint32_t symbols_offset;
  uint32_t symbols;
  uint16_t optional_header_bytes;
  uint16_t characteristics;
};

// What `cl /bigobj` writes in the place of `FileHeader`.
struct BigObjectHeader {
  char signature[12];
  char class_id[16];
  char unused[16];
  uint32_t sections;
  uint32_t symbols_offset;
  uint32_t symbols;
};

struct SectionHeader {
  char name[8];
  uint32_t virtual_size;
  uint32_t virtual_address;
  uint32_t stored_size;
  uint32_t stored_offset;
  char unused[16];
};

static_assert(sizeof(FileHeader) == 20 && sizeof(BigObjectHeader) == 56 && sizeof(SectionHeader) == 40);

constexpr size_t kPeOffsetField = 0x3c;  // In the MS-DOS header.
constexpr auto kPeSignature = "PE\0\0"sv;
constexpr uint16_t kPe32PlusMagic = 0x20b;
constexpr size_t kImageBaseField = 24;                     // In the optional header of PE32+.
constexpr uint16_t kMachines[] = {0x14c, 0x8664, 0xaa64};  // x86, x86-64 and Arm64.
constexpr auto kBigObjectClass = "\xc7\xa1\xba\xd1\xee\xba\xa9\x4b\xaf\x20\xfa\xf6\x6a\xa4\xdc\xb8"sv;
constexpr uint64_t kSymbolBytes = 18;
constexpr uint64_t kBigSymbolBytes = 20;

bool is_image(Bytes file) { return file.starts_with("MZ"); }

bool is_big_object(Bytes file) {
  return file.size >= sizeof(BigObjectHeader) && file.starts_with("\0\0\xff\xff"sv) &&
         file.from(offsetof(BigObjectHeader, class_id)).starts_with(kBigObjectClass);
}

// An object has no signature of its own.
bool is_plain_object(Bytes file) {
  if (file.size < sizeof(FileHeader)) return false;
  const auto header = file.read<FileHeader>(0);
  return header.optional_header_bytes == 0 &&
         std::count(std::begin(kMachines), std::end(kMachines), header.machine) > 0;
}

}  // namespace

bool CoffFile::recognises(Bytes file) { return is_image(file) || is_big_object(file) || is_plain_object(file); }

CoffFile::CoffFile(Bytes file) : file_(file), is_object_(!is_image(file)) {
  if (is_big_object(file)) {
    const auto header = file.read<BigObjectHeader>(0);
    table_ = file.slice(sizeof(header), header.sections * sizeof(SectionHeader));
    strings_offset_ = header.symbols_offset + header.symbols * kBigSymbolBytes;
    return;
  }
  Bytes rest = file;
  if (!is_object_) {
    rest = file.from(file.read<uint32_t>(kPeOffsetField));
    if (!rest.take(kPeSignature.size()).starts_with(kPeSignature)) {
      reject("a Windows program or library must have a PE signature, got other bytes");
    }
  }
  const auto header = rest.take(sizeof(FileHeader)).read<FileHeader>(0);
  const Bytes optional = rest.take(header.optional_header_bytes);
  if (optional.size > 0 && optional.read<uint16_t>(0) == kPe32PlusMagic) {
    image_base_ = optional.read<uint64_t>(kImageBaseField);
  }
  table_ = rest.take(header.sections * sizeof(SectionHeader));
  strings_offset_ = header.symbols_offset + header.symbols * kSymbolBytes;
}

// Microsoft's linker cuts a name to 8 bytes. Objects and other linkers write "/N", an offset into the string table.
bool CoffFile::has_name(Bytes header, std::string_view name) const {
  std::string_view field = header.slice(0, sizeof(SectionHeader::name)).chars();
  field = field.substr(0, field.find('\0'));
  uint32_t offset = 0;
  if (!header.starts_with("/") ||
      std::from_chars(field.data() + 1, field.data() + field.size(), offset).ec != std::errc{}) {
    return field == name.substr(0, sizeof(SectionHeader::name));
  }
  const std::string_view stored = file_.from(strings_offset_ + offset).chars().substr(0, name.size() + 1);
  return stored.substr(0, stored.find('\0')) == name;
}

Section CoffFile::section(std::string_view name) const {
  Section found;
  for (Bytes rest = table_; rest.size > 0;) {
    const Bytes entry = rest.take(sizeof(SectionHeader));
    if (!has_name(entry, name)) continue;
    if (found.bytes.size > 0) reject("a Windows binary must have one ", std::string(name), " section, got several");
    const auto header = entry.read<SectionHeader>(0);
    // An image rounds the stored size up to its file alignment.
    const bool padded = !is_object_ && header.virtual_size != 0 && header.virtual_size < header.stored_size;
    found = {file_.slice(header.stored_offset, padded ? header.virtual_size : header.stored_size),
             image_base_ + header.virtual_address};
  }
  return found;
}

}  // namespace fatops::detail
