// The tuned values of batch normalisation.
#pragma once

namespace fatops::detail::normalization::tuning {

// Times are microseconds on an H100, forward / backward, in fp16 with a ReLU and replayed from a graph. Other GPUs take
// the same values.

// One block fills a multiprocessor's registers. [332000, 96] takes 77 / 138, which is 2.5 and 2.3 TB/s.
constexpr int kThreads = 512;
// That array takes 82 forward with 2 and 77 with 6; backward, 139 with 2 and 143 with 4.
constexpr int kForwardRowsInFlight = 4;
constexpr int kBackwardRowsInFlight = 3;
// Wide tiles read whole cache lines, and narrow ones have fewer partial results to merge. With a residual, in tiles of
// 32, 64 and 128 channels, [60000, 256] takes 50 / 90, 46 / 88 and 47 / 86, and [7000, 128] takes 8.7 / 9.0, 9.6 / 11.1
// and 12.2 / 12.4. [332000, 96] takes 105 / 180 in tiles of 32, and 95 / 177 in one.
constexpr int kMinElementsForWideTiles = 1 << 22;
constexpr int kMaxTile = 128;
// [2000, 256] takes 8.3 / 8.3 with 1, 7.8 / 8.6 with 2, and 7.7 / 10.4 with 4.
constexpr int kMinRowsPerThread = 2;
// Of 256 channels, 1000 rows take 8.6 / 12.8 in one launch and 7.4 / 8.4 in two, and 2000 rows 12.0 / 21.5 and
// 7.8 / 8.6. A second launch also costs the host about 4.
constexpr int kMaxRowsForOneLaunch = 1024;

// The CPU's are not measured. A block is read twice, so it should fit the L2 cache, and it is summed in fp32.
constexpr int kCpuBlockElements = 1 << 14;
constexpr int kCpuMinBlockRows = 32;
constexpr int kCpuMaxBlockRows = 256;
constexpr int kCpuTaskElements = 1 << 16;

}  // namespace fatops::detail::normalization::tuning
