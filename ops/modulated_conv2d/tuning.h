// The tuned values of modulated_activation's GPU kernels.
//
// They were chosen on an H100 (sm_90a), and every other image inherits them unmeasured. Times are in fp16, for a batch
// of 8 with 32 channels at 1024 x 1024 / 256 channels at 128 x 128, which a copy moves in 360 / 47 us. Where a value
// gives only its reason, no alternative was measured.
#pragma once

namespace fatops::detail::modulated {

namespace pixels {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;  // Pixels. Their colours are handed to as many lanes.

// How far ahead a block prefetches. On an H200, without toRGB, it takes 346 / 47 us for not at all, 305 / 41 for 1,
// 306 / 43 for 4 and 398 / 51 for 8.
constexpr int kBlocksAheadPerSm = 1;

}  // namespace pixels

namespace blur {

constexpr int kThreads = 128;

// Four leave a thread 128 registers, with which it would spill before sm_80.
template <int Arch>
constexpr int kBlocksPerSm = Arch >= 80 ? 4 : 3;

// A thread's results in a row: 16 bytes of channels, in one or two columns. Channels x columns of 8 x 1 take 485 / 68
// us, 4 x 2 take 523 / 70, 4 x 4 take 479 / 69 with 165 registers, and 8 x 2 take 491 / 69 with 160.
constexpr int kElements = 8;

// How far ahead rows are asked into the L2 cache: 549 / 74 us for not at all, 485 / 68 for 2 and 491 / 70 for 5.
constexpr int kPrefetchRows = 2;

// Images are cut into segments of rows until each multiprocessor has this many threads. Each segment reads three rows
// twice: with 8, 16, 32 and 64 rows it takes 563 / 74, 507 / 69, 493 / 68 and 485 / 69 us.
constexpr int kWantedThreadsPerSm = 1024;
constexpr int kFewestRows = 4;
constexpr int kMostRows = 64;

}  // namespace blur

namespace backward {

constexpr int kThreads = 256;
constexpr int kChannels = 4;  // Of a thread, which keeps 12 numbers for each in registers.
constexpr int kPixelsAtOnce = 4;
constexpr int kWantedBlocksPerSm = 4;  // Two waves. More blocks would leave more sums to add.

}  // namespace backward

}  // namespace fatops::detail::modulated
