// Reads sections out of Windows' binaries: PE images (.dll, .pyd, .exe) and COFF objects (.obj, members of a .lib).
// The layout is that of Microsoft's "PE Format" specification.
#pragma once

#include <string_view>

#include "binaries/section.h"

namespace fatops::detail {

class CoffFile {
 public:
  static bool recognises(Bytes file);

  explicit CoffFile(Bytes file);

  bool is_object() const { return is_object_; }

  // Empty if there is none. A linker merges the sections of one name, so two of them are refused.
  Section section(std::string_view name) const;

 private:
  bool has_name(Bytes header, std::string_view name) const;

  Bytes file_;
  bool is_object_;
  Bytes table_;
  uint64_t strings_offset_ = 0;
  uint64_t image_base_ = 0;
};

}  // namespace fatops::detail
