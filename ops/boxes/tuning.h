// The tuned values of the box operators' GPU kernels.
//
// They were timed on an H200 (sm_90a), and every other image inherits them unmeasured. Each gives its reason, and no
// alternative was measured. NMS takes 8.9 us for 500 boxes in order, 28 for 4,096, 87 for 9,000 and 2,100 for 100,000;
// ranking them by their scores adds 3.5, 9, 24 and 2,300.
#pragma once

namespace fatops::detail::boxes {

// The threads of the overlaps and of points in boxes. Detectors' calls are small, so small blocks spread them further.
constexpr int kThreads = 128;

// NMS settles this many boxes at a time. Their mask, a bit for each pair, is 2 MB.
constexpr int kBand = 4096;

// The boxes that one block of NMS settles, with a thread and its row of the mask in registers for each.
constexpr int kChunk = 512;

// The worse boxes that a block tests against 32 better ones.
constexpr int kTileRows = 128;

// The boxes that a warp ranks at once, which share each load of a score.
constexpr int kRankedPerWarp = 4;

}  // namespace fatops::detail::boxes
