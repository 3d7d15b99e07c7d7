// The tuned values of the point operators' GPU kernels.
//
// They were chosen on an H100 (sm_90a), and every other image inherits them unmeasured. Where a value gives only its
// reason, no measurement of an alternative was recorded.
#pragma once

namespace fatops::detail::points {

// Small blocks, since a block lasts as long as its slowest centre.
constexpr int kQueryThreads = 128;

// The points that a thread holds while it samples a cloud in registers, or takes in a sweep.
constexpr int kPointsPerThread = 4;
constexpr int kMostResidentThreads = 1024;
constexpr int kSweepThreads = 256;

// The buckets of a cloud, which are also the threads of the block that samples it, and the loads that a lane has in
// flight while its warp scans one.
constexpr int kBuckets = 1024;
constexpr int kBucketLoads = 6;

// A pick is swept by the whole GPU while it would have one block visit more than this share of the points.
constexpr int kPointsPerSweep = 6000;

// The sweeps that take as long as sorting the points into buckets.
constexpr int kSweepsPerSort = 24;

}  // namespace fatops::detail::points
