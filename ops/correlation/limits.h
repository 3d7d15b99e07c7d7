// The range of correlation's parameters.
#pragma once

#include <cstdint>

namespace fatops::detail::cost_volume {

// With this, the number of planes and every position fit 32 bits.
constexpr int64_t kMaxParameter = 1 << 14;

}  // namespace fatops::detail::cost_volume
