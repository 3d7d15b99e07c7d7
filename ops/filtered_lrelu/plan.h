// Which GPU kernel takes a problem.
#pragma once

#include "core/variants.h"

namespace fatops::detail {

inline const Variant kLreluStripsVariant{"strips"};
inline const Variant kLreluTensorCoresVariant{"tensor_cores"};

}  // namespace fatops::detail
