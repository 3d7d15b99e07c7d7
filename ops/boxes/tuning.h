// The tuned values of the box operators' GPU kernels.
//
// They were measured on an H200 (sm_90a), and every other image inherits them unmeasured. nms_4096 and nms_9000 of
// `fatops bench` take 35 and 103 us, and the pairs of times below are theirs.
#pragma once

namespace fatops::detail::boxes {

// The threads of the overlaps and of points in boxes. Detectors' calls are small, so small blocks spread them further.
// overlap_512x40 takes 2.8 us with 256 too.
constexpr int kThreads = 128;

// NMS settles this many boxes at a time. Their mask, a bit for each pair, is 2 MB. With 2,048: 39 and 114.
constexpr int kBand = 4096;

// The boxes that one block of NMS settles, with a thread and its row of the mask in registers for each. With 256: 36
// and 107.
constexpr int kChunk = 512;

// The worse boxes that a block tests against 32 better ones. With 256: 36 and 108.
constexpr int kTileRows = 128;

// The boxes that a warp ranks at once, which share each load of a score. With 1: 38 and 128.
constexpr int kRankedPerWarp = 4;

}  // namespace fatops::detail::boxes
