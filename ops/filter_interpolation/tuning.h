// The tuned values of filter interpolation's GPU kernels.
//
// They were chosen on an H100 (sm_90a), and every other image inherits them unmeasured. No measurement of an
// alternative was recorded for any of them, so each gives only its reason.
//
// On an H200, training_context of `fatops bench` takes 112 us forward and 214 backward through windows, and 246 and 298
// without them.
#pragma once

namespace fatops::detail::interpolation {

constexpr int kThreads = 256;

// Blocks that a multiprocessor must hold, which bounds the registers. A window's thread keeps 32 weights in them.
constexpr int kWindowBlocksPerSm = 2;
constexpr int kDirectBlocksPerSm = 3;
constexpr int kDirectGradientBlocksPerSm = 4;

// Fewer channels do not pay for finding a window.
constexpr int kFewestWindowChannels = 8;

// A window's pixels, for each thread. That is room for 40 x 31 or 64 x 19, of which a constant flow needs 35 x 19.
constexpr int kSlotsPerThread = 5;

// The shared memory of a window for the image's gradient, within half of a multiprocessor's. The least is what every
// card has, and the most leaves some for the L1 cache. What two windows do not take holds the terms of crowded pixels.
constexpr int kLeastGradientSharedBytes = 47 * 1024;
constexpr int kMostGradientSharedBytes = 72 * 1024;

// A thread's channels in the image's gradient where there is no window. They share each load of a weight.
constexpr int kDirectChannels = 8;

// Loads in flight for a pixel that copies, after a window. The registers are free by then, and the block waits for it.
constexpr int kCopiesInFlight = 32;

}  // namespace fatops::detail::interpolation
