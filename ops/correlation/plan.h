// Which GPU kernel takes a problem.
#pragma once

#include "correlation/problem.h"

namespace fatops::detail::cost_volume {

enum class Kernel : int { quads, general };

Kernel choose_kernel(const Problem& problem, Refusals& refusals);

// Split-K for the forward quads: the warps, a power of two, that divide the channels of each of `jobs` among them.
int choose_split_k(const Problem& problem, int64_t jobs, const Gpu& gpu);

}  // namespace fatops::detail::cost_volume
