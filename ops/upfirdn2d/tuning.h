// The tuned values of upfirdn2d's GPU kernels.
//
// They were measured on an H200 (sm_90a) unless a value names the H100, and every other image inherits them unmeasured.
// Times are for the cases of `fatops bench`, forward / backward.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::resample {

// A separable filter with more products than this for each output takes two passes, on the CPU too. With fewer, the
// second trip through memory costs more than it saves.
constexpr int kMostTapsInOnePass = 16;

// Planes with a shorter side go to the general kernel, since they would leave most lanes of the others idle.
constexpr int kShortestSide = 8;

// On the H200, g_blur_128x256 takes 54 / 67 us by strips, 266 / 327 by tiles and 1427 / 1413 in the general kernel.
namespace strips {

// With 128, g_blur_128x256 takes 3.5% longer in each direction.
constexpr int kThreads = 64;

// Registers hold only the next step's rows, which is too few bytes in flight to keep the memory busy. So rows are
// prefetched to the L2 cache this far ahead. g_blur_32x1024 takes 162, 157, 152 and 150 us with 2, 3, 4 and 6, and
// d_blur_512x64, in fp32, takes 26.9, 25.9, 26.2 and 26.9.
template <int ElementBytes>
constexpr int kRowsAhead = ElementBytes == 2 ? 4 : 3;

// Blocks that a multiprocessor must hold, or 0 for no bound. The bound makes d_blur_32x1024 2% quicker. In fp32 it cost
// d_blur_512x64 7%, and on other images it would make the kernels spill.
FATOPS_INLINE constexpr int blocks_per_sm(int arch, int element_bytes, int taps, bool channels_last) {
  return arch == 90 && element_bytes == 2 && taps == 4 && !channels_last ? 640 / kThreads : 0;
}

// Long strips waste less on the rows that fill the stages, and short ones give a small problem enough threads. These
// are whole waves of each kernel: augment_up takes 90 us in 2.9 waves, and 101 in 3.1.
FATOPS_INLINE constexpr int threads_per_sm(bool is_16_bit_planar, int down) {
  return (is_16_bit_planar ? 1280 : 1536) / down;
}

// An H100's memory prefers short strips, whose blocks keep closer together. By the steps of a strip:
//
//                              8     13    16    22    33
//     d_blur_32x1024, H100     215   196   198   208   217
//     d_blur_32x1024, H200     211   182   177   168   164
//     d_skip_32x1024, H100     124   123   127   124   126
//     d_skip_32x1024, H200     113   105   103   103   100
constexpr int kMostBlurSteps = 16;
constexpr int kMostSteps = 33;

// In halving an fp32 image with 4 taps, strips longer than this are cut to give up to twice the threads. On the H100,
// g_image_512 backward takes 25.5, 25.1 and 27.8 us with 8, 11 and 16 steps.
constexpr int kFp32DownSteps = 11;

}  // namespace strips

// For rows of results that are not whole chunks. On the H100, planes of 17, 33, 65, 129 and 257 columns take 4.7, 9.6,
// 28.8, 28.9 and 28.8 us, and by strips 5.8, 11.5, 30.1, 29.9 and 29.2. With 64 columns the strips win by 6%.
namespace bands {

constexpr int kMostThreads = 256;
// Or 0 for no bound. It keeps the kernel at 32 registers and not 48. Its gain has not been measured alone.
FATOPS_INLINE constexpr int blocks_per_sm(int arch) { return arch == 90 ? 8 : 0; }
constexpr int kThreadRows = 22;  // With 11, 17 and 33, d_blur_512x64 takes 14%, 1% and 1% longer.

}  // namespace bands

// No network in the benchmark needs the tiles, so these are by reason alone.
namespace tiles {

constexpr int kWarps = 8;
constexpr int kRowsEach = 4;               // A thread's outputs, which share each tap that it reads.
constexpr int kMostSharedFloats = 10'000;  // Within the 48 KB that every card has.

}  // namespace tiles

// On the H200, d_input_blur takes 108 us, against 526 in two passes of tiles. With 5 taps the two are level.
namespace long_filter {

constexpr int kWarps = 8;
constexpr int kBlocksPerSm = 3;  // With 4 it takes 114 us.
constexpr int kRun = 16;  // A thread's outputs, which share each element that it reads. With 8 it takes 16% longer.
constexpr int kLoadsPerRow = 6;  // In flight together. With up to 65 taps, that is all of a tile.

}  // namespace long_filter

}  // namespace fatops::detail::resample
