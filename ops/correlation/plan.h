// Which GPU kernel takes a problem.
#pragma once

#include "core/variants.h"

namespace fatops::detail {

inline const Variant kQuadsVariant{"quads"};

}  // namespace fatops::detail
