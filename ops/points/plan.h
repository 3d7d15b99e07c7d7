// Which GPU kernels sample a cloud.
#pragma once

#include "points/problem.h"

namespace fatops::detail::points {

enum class Kernel : int { resident, buckets, sweeps };

Kernel choose_kernel(const Sampling& problem, Refusals& refusals);

// The first picks change most of a cloud, so the whole GPU applies this many before one block goes on with buckets.
int sweeps_before_buckets(const Sampling& problem);

}  // namespace fatops::detail::points
