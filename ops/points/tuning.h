// The tuned values of the point operators' GPU kernels.
//
// They were chosen on an H200 (sm_90a), and every other image inherits them unmeasured. Where a value gives only its
// reason, no measurement of an alternative was recorded.
#pragma once

namespace fatops::detail::points {

// Small blocks, since a block of ball query lasts as long as its slowest centre. ball_27648_in_4096 takes 34.6 us,
// and 35.3 with 256.
constexpr int kQueryThreads = 128;

// The points that a sampling thread keeps in registers. Every warp repeats the choice among the candidates, so fewer
// warps are better: 4,096 picks of 180,000 points take 2,226, 2,044 and 1,706 us with 4, 8 and 12.
constexpr int kPointsPerThread = 12;

// The points beyond those that it loads at once.
constexpr int kRestPerThread = 4;

// 2,048 picks of 20,000 points take 661 us, 836 with at least 256 threads, and 663 with at most 256.
constexpr int kLeastSamplingThreads = 128;
constexpr int kMostSamplingThreads = 512;

// More blocks offer more candidates, and so make more picks in a round: the case above takes 2,590, 2,146 and 1,706 us
// with 32, 64 and 128. But up to 32 a lane has only one candidate to update, which is better while so few blocks hold
// the cloud: 2,048 picks of 20,000 points take 727, 844 and 920 us.
constexpr int kMostTeamBlocks = 128;
constexpr int kSmallTeamBlocks = 32;

// A cloud of up to this many points has one block. With 8 points in a thread, 512 picks of 1,024 take 191 us so and 240
// in a team of 16, and 1,024 picks of 4,096 take 499 and 371.
constexpr int kMostPointsAlone = 2048;

// How often a team's first block looks for the others. A look takes a trip to the L2 cache, and blocks that have room
// all start within a few microseconds.
constexpr int kArrivalPolls = 512;

}  // namespace fatops::detail::points
