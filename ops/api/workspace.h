// Gives a described operator the workspace that it asks for.
#pragma once

#include "core/description.h"

namespace fatops::detail {

// `arguments` is the checked copy of `given`.
Status run_with_workspace(const Description& op, Arguments& arguments, const fatops_arguments& given,
                          const fatops_context& resources);

}  // namespace fatops::detail
