// The tuned values of batch normalisation.
#pragma once

namespace fatops::detail::normalization::tuning {

constexpr int kThreads = 512;
constexpr int kForwardRowsInFlight = 4;
constexpr int kBackwardRowsInFlight = 4;
constexpr int kBlocksPerSm = 1;
constexpr int kMinSlabRows = 256;
constexpr int kMaxRowsForOneLaunch = 1024;

// The CPU's are not measured. A block is read twice, so it should fit the L2 cache, and it is summed in fp32.
constexpr int kCpuBlockElements = 1 << 14;
constexpr int kCpuMinBlockRows = 32;
constexpr int kCpuMaxBlockRows = 256;
constexpr int kCpuTaskElements = 1 << 16;

}  // namespace fatops::detail::normalization::tuning
