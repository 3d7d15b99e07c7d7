// Which GPU kernel takes a problem.
#pragma once

#include "filter_interpolation/problem.h"

namespace fatops::detail::interpolation {

// The channels that go through a window together: one 16-byte slot of shared memory for each pixel.
constexpr int kGroup = 4;

// For the forward pass and the image's gradient alike.
enum class Kernel : int { windows, direct };

Kernel choose_kernel(const Problem& problem, Refusals& refusals);

// The dynamic shared memory of a block that gathers the image's gradient through a window.
int gradient_shared_bytes(const Gpu& gpu);

}  // namespace fatops::detail::interpolation
