// Which GPU kernel takes a problem.
#pragma once

#include "core/variants.h"

namespace fatops::detail {

inline const Variant kStripsVariant{"strips"};
inline const Variant kTilesVariant{"tiles"};

}  // namespace fatops::detail
