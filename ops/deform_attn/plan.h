// Which GPU kernel takes a problem.
#pragma once

#include "core/variants.h"

namespace fatops::detail {

inline const Variant kByCellVariant{"by_cell"};
inline const Variant kByOwnerVariant{"by_owner"};
inline const Variant kUsualHeadsVariant{"usual_heads"};

}  // namespace fatops::detail
