// Which GPU kernel takes a problem.
#pragma once

#include "core/variants.h"

namespace fatops::detail {

inline const Variant kSparseTensorCoresVariant{"tensor_cores"};

}  // namespace fatops::detail
