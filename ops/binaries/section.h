// A section of a library, program or object, in any format.
#pragma once

#include <cstdint>

#include "binaries/bytes.h"

namespace fatops::detail {

struct Section {
  Bytes bytes;
  uint64_t address = 0;  // As pointers stored in the file give it.
};

}  // namespace fatops::detail
