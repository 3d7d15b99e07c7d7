// The tuned values of filter interpolation's GPU kernels.
//
// They were measured on an H200 (sm_90a), and every other image inherits them unmeasured. Times are for the cases of
// `fatops bench`, forward / backward.
//
// training_context takes 112 / 214 us through windows, and 246 / 298 without them.
#pragma once

namespace fatops::detail::interpolation {

constexpr int kThreads = 256;

// Blocks that a multiprocessor must hold, which bounds the registers. A window's thread keeps 32 weights in them.
// 720p_context takes 687 / 1104 us, and 849 / 1388 with one block of windows. 720p_frame takes 44 / 315, and 44 / 330
// with two blocks of each direct kernel.
constexpr int kWindowBlocksPerSm = 2;
constexpr int kDirectBlocksPerSm = 3;
constexpr int kDirectGradientBlocksPerSm = 4;

// Fewer channels do not pay for finding a window.
constexpr int kFewestWindowChannels = 8;

// A window's pixels, for each thread. That is room for 40 x 31 or 64 x 19, of which a constant flow needs 35 x 19.
// With 4, 720p_context_objects takes 791 / 1380 us against 795 / 1362.
constexpr int kSlotsPerThread = 5;

// The shared memory of a window for the image's gradient, within half of a multiprocessor's. The least is what every
// card has, and the most leaves some for the L1 cache. What two windows do not take holds the terms of crowded pixels.
// That case's backward pass takes 1486 us with the least.
constexpr int kLeastGradientSharedBytes = 47 * 1024;
constexpr int kMostGradientSharedBytes = 72 * 1024;

// A thread's channels in the image's gradient where there is no window. They share each load of a weight. The three
// channels of 720p_frame would be 5% quicker with 4, but deeper images would load each weight twice as often.
constexpr int kDirectChannels = 8;

// Loads in flight for a pixel that copies, after a window. The registers are free by then, and the block waits for it.
// With 8, 720p_context's backward pass takes 0.6% longer.
constexpr int kCopiesInFlight = 32;

}  // namespace fatops::detail::interpolation
