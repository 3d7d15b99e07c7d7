// The tuned values of bias_act's GPU kernels.
//
// They were measured on an H200 (sm_90a), and every other image inherits them unmeasured. Times are for the cases of
// `fatops bench`, forward / backward.
#pragma once

namespace fatops::detail::activation {

// 128x256 in fp16 is 2% / 12% slower with 256.
constexpr int kThreads = 128;

// Packs that a thread loads before it uses the first. Where the activation is computed from x with exponentials, there
// is arithmetic to hide the wait behind. Backward, 2 costs that case 3%. Forward on an H100, 4 gains nothing there, and
// takes [4, 512, 8, 8] from 2.2 to 2.9 us. A pack of fp64 is two loads already, and two packs spill on sm_120.
template <typename T, bool Smooth>
constexpr int kForwardLoads = Smooth || sizeof(T) == 8 ? 1 : 2;
template <bool FromInput>
constexpr int kBackwardLoads = FromInput ? 1 : 4;

// The backward pass by columns has one wave of blocks, this many on each multiprocessor. More blocks would leave more
// partial sums for the bias gradient. 128x256_channels_last takes 48 us, 47 with 2, and 54 with blocks of 128.
constexpr int kColumnBlocksPerSm = 3;
constexpr int kColumnThreads = 256;  // Also of the kernel that adds the partial sums.

}  // namespace fatops::detail::activation
