// Every operator's description, with the form in which the C API hands it out.
#pragma once

#include "core/description.h"

namespace fatops::detail {

struct Registered {
  fatops_operator exported;
  Description description;
};

// In the order of `fatops::Operator`.
const std::vector<Registered>& registry();

}  // namespace fatops::detail
