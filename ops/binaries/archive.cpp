#include "binaries/archive.h"

#include <ar.h>

#include <charconv>

namespace fatops::detail {
namespace {

constexpr std::string_view kThinMagic = "!<thin>\n";
constexpr std::string_view kBsdLongName = "#1/";

size_t read_decimal(const char* begin, const char* end) {
  size_t value = 0;
  if (std::from_chars(begin, end, value).ec != std::errc{}) {
    reject("an archive member's size must be a decimal number, got other bytes");
  }
  return value;
}

}  // namespace

bool is_archive(Bytes file) { return file.starts_with(ARMAG) || file.starts_with(kThinMagic); }

void for_each_member(Bytes archive, const std::function<void(Bytes)>& visit) {
  if (archive.starts_with(kThinMagic)) reject("a thin archive only names its members: inspect those files instead");
  for (Bytes rest = archive.from(SARMAG); rest.size > 0;) {
    const Bytes header = rest.take(sizeof(ar_hdr));
    if (!header.from(offsetof(ar_hdr, ar_fmag)).starts_with(ARFMAG)) {
      reject("an archive member must start at offset ", header.data - archive.data, ", got other bytes");
    }
    const auto fields = header.read<ar_hdr>(0);
    Bytes member = rest.take(read_decimal(fields.ar_size, std::end(fields.ar_size)));
    if (member.size % 2 == 1 && rest.size > 0) rest.take(1);
    if (header.starts_with(kBsdLongName)) {
      member.take(read_decimal(fields.ar_name + kBsdLongName.size(), std::end(fields.ar_name)));
    }
    // "/123" is a member with a long name. Every other name that starts with a slash is a table.
    const bool is_table = fields.ar_name[0] == '/' && (fields.ar_name[1] < '0' || fields.ar_name[1] > '9');
    if (!is_table) visit(member);
  }
}

}  // namespace fatops::detail
