// Which GPU kernels take a forward pass.
#pragma once

#include "flow_projection/problem.h"

namespace fatops::detail::projection {

enum class Kernel : int { small_frames, atomics, sorted };

// Of the pixels that a block writes.
constexpr int kTileSide = 32;

Kernel choose_kernel(const Problem& problem, bool deterministic, const Gpu& gpu, Refusals& refusals);

}  // namespace fatops::detail::projection
