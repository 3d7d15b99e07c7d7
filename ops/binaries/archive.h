// Splits a static library, in the format of GNU or BSD `ar`, into its members.
#pragma once

#include <functional>

#include "binaries/bytes.h"

namespace fatops::detail {

bool is_archive(Bytes file);

// The tables of symbols and long names come as members too. Throws if the bytes are malformed.
void for_each_member(Bytes archive, const std::function<void(Bytes)>& visit);

}  // namespace fatops::detail
