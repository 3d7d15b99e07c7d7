// The tuned values of bias_act's GPU kernels.
//
// They were measured on an H200 (sm_90a), and every other image inherits them unmeasured. Times are for the cases of
// `fatops bench`, forward / backward.
#pragma once

namespace fatops::detail::activation {

// 128x256 in fp16 takes 39.3 / 44.3 us, and 40.0 / 49.5 with 256.
constexpr int kThreads = 128;

// Packs that a thread loads before it uses the first. Where the activation is computed from x with exponentials, there
// is arithmetic to hide the wait behind. Forward, that case is within 3% for 1, 2 and 4; backward, 2 costs 3%.
template <bool Smooth>
constexpr int kForwardLoads = Smooth ? 1 : 2;
template <bool FromInput>
constexpr int kBackwardLoads = FromInput ? 1 : 4;

// The backward pass by columns has one wave of blocks, this many on each multiprocessor. More blocks would leave more
// partial sums for the bias gradient. 128x256_channels_last takes 48 us, 47 with 2, and 54 with blocks of 128.
constexpr int kColumnBlocksPerSm = 3;
constexpr int kColumnThreads = 256;  // Also of the kernel that adds the partial sums.

}  // namespace fatops::detail::activation
