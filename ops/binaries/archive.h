// Splits a static library, in the format of GNU or BSD `ar` or of Microsoft's `lib`, into its members.
#pragma once

#include <functional>

#include "binaries/bytes.h"

namespace fatops::detail {

bool is_archive(Bytes file);

// Leaves out the tables of symbols and long names, but for BSD's. Throws if the bytes are malformed.
void for_each_member(Bytes archive, const std::function<void(Bytes)>& visit);

}  // namespace fatops::detail
