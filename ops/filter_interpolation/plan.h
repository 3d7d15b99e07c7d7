// Which GPU kernel takes a problem.
#pragma once

#include "core/variants.h"

namespace fatops::detail {

inline const Variant kWindowsVariant{"windows"};

}  // namespace fatops::detail
