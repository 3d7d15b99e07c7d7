// Unpacks fatbin entries with the system's liblz4 and libzstd, loaded on first use so that fatops needs neither.
#pragma once

#include <optional>
#include <string>

#include "binaries/bytes.h"

namespace fatops::detail {

enum class Codec { lz4, zstd };

// Nothing if the system lacks the codec, or if `packed` does not give exactly `size` bytes. Sizes are below 2 GiB.
std::optional<std::string> decompress(Codec codec, Bytes packed, size_t size);

}  // namespace fatops::detail
