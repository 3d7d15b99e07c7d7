// The tuned values of bias_act's GPU kernels.
//
// They were chosen on an H100 (sm_90a), and every other image inherits them unmeasured. No measurement of an
// alternative was recorded for any of them, so each gives only its reason.
#pragma once

namespace fatops::detail::activation {

constexpr int kThreads = 256;

// Packs that a thread loads before it uses the first. Where the activation is computed from x with exponentials, there
// is arithmetic to hide the wait behind.
template <bool Smooth>
constexpr int kForwardLoads = Smooth ? 1 : 2;
template <bool FromInput>
constexpr int kBackwardLoads = FromInput ? 1 : 4;

// The backward pass by columns has one wave of blocks, this many on each multiprocessor. More blocks would leave more
// partial sums for the bias gradient.
constexpr int kColumnBlocksPerSm = 3;

}  // namespace fatops::detail::activation
