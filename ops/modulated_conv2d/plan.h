// Which GPU kernel takes a modulated activation, and how it cuts the images.
#pragma once

#include "modulated_conv2d/problem.h"

namespace fatops::detail::modulated {

enum class Kernel : int { pixels, blur, general };

Kernel choose_kernel(const Problem& problem, Refusals& refusals);

// The rows that a thread of the blur walks down, with `threads` side by side.
int rows_per_segment(int rows, int64_t threads, const Gpu& gpu);

}  // namespace fatops::detail::modulated
