// A plan's answer with its reasons, as one value to compare.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <utility>

#include "core/variants.h"

namespace fatops::detail {

// Calls `plan(arguments..., refusals)`.
template <typename Plan, typename... Arguments>
auto choice_of(const Plan& plan, const Arguments&... arguments) {
  Refusals refusals;
  const auto chosen = plan(arguments..., refusals);
  return std::pair{chosen, refusals.text()};
}

template <typename Chosen>
auto choice(Chosen chosen, const std::string& refused = "") {
  return std::pair{chosen, refused};
}

}  // namespace fatops::detail
