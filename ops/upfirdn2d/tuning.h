// The tuned values of upfirdn2d's GPU kernels.
//
// They were chosen on an H100 or an H200 (both sm_90a), and every other image inherits them unmeasured. Times are for
// the cases of `fatops bench`, forward / backward. Where a value gives only its reason, no measurement of an
// alternative was recorded.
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

constexpr int kThreads = 128;

// Registers hold only the next step's rows, which is too few bytes in flight to keep the memory busy. So rows are
// prefetched to the L2 cache this far ahead.
constexpr int kRowsAhead = 6;

// Blocks that a multiprocessor must hold, or 0 for no bound. Left alone, the compiler takes up to 32 registers more
// than it needs on sm_90a. Other images are left alone, since the same bounds would make sm_70 spill.
FATOPS_INLINE constexpr int blocks_per_sm(int arch, int element_bytes, int down, int taps, bool channels_last) {
  if (arch != 90 || channels_last) return 0;
  if (taps > 4) return element_bytes == 4 && down == 2 ? 3 : 4;
  return element_bytes == 4 ? 6 : 5;
}

// Long strips waste less on the rows that fill the stages; short ones give a small problem enough threads.
struct Length {
  int wanted_threads_per_sm;
  int most_steps;
};

// On the H200, by the steps of a strip:
//
//                       8           16          22          32          66
//     d_blur_32x1024    281 / 238   245 / 200   235 / 191   231 / 184   223 / 177
//     d_blur_128x256    78 / 64     70 / 55     68 / 54     66 / 51     65 / 50
//     d_blur_512x64     33 / 27     30 / 27     36 / 25     36 / 26     36 / 28
//     augment_down      119 / 113   98 / 96     97 / 98     86 / 92     86 / 104
//
// So the long ones are for the blur in 16 bits, and for downsampling with 12 taps in fp32.
constexpr Length kShort{1536, 32};
constexpr Length kLong{768, 66};

}  // namespace strips

namespace tiles {

constexpr int kWarps = 8;
constexpr int kRowsEach = 4;               // A thread's outputs, which share each tap that it reads.
constexpr int kMostSharedFloats = 10'000;  // Within the 48 KB that every card has.

}  // namespace tiles

// On the H200, d_input_blur takes 116 us, against 526 in two passes of tiles. With 5 taps the two are level.
namespace long_filter {

constexpr int kWarps = 8;
constexpr int kBlocksPerSm = 4;
constexpr int kRun = 16;         // A thread's outputs, so that each element that it reads feeds as many multiply-adds.
constexpr int kLoadsPerRow = 6;  // In flight together. With up to 65 taps, that is all of a tile.

}  // namespace long_filter

}  // namespace fatops::detail::resample
