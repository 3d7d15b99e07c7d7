// The tuned values of batch normalisation.
#pragma once

namespace fatops::detail::normalization::tuning {

// Times are microseconds on an H200, forward / backward, in fp16 with a ReLU and replayed from a graph. Other GPUs take
// the same values.

// Not varied. With them [331872, 96] takes 63 / 99, which is 3.0 and 3.2 TB/s.
constexpr int kThreads = 512;
constexpr int kForwardRowsInFlight = 4;
constexpr int kBackwardRowsInFlight = 4;
// [41484, 96] takes 12.8 / 15.2 with one, and 20.9 / 21.8 with two; [331872, 96] takes 76 / 108 with two.
constexpr int kBlocksPerSm = 1;
// [2000, 256] takes 10.2 / 9.1 with 128, 10.9 / 7.6 with 256, 11.8 / 9.1 with 512, and 13.9 / 12.6 with 1024.
constexpr int kMinSlabRows = 256;
// Of 256 channels, 1000 rows take 9.6 / 11.2 in one launch and 11.1 / 7.9 in two, and 2000 rows 13.3 / 17.6 and
// 10.9 / 7.6. A second launch also costs the host about 4.
constexpr int kMaxRowsForOneLaunch = 1024;

// The CPU's are not measured. A block is read twice, so it should fit the L2 cache, and it is summed in fp32.
constexpr int kCpuBlockElements = 1 << 14;
constexpr int kCpuMinBlockRows = 32;
constexpr int kCpuMaxBlockRows = 256;
constexpr int kCpuTaskElements = 1 << 16;

}  // namespace fatops::detail::normalization::tuning
