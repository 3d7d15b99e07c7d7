// The tuned values of sparse convolution on GPUs. They were chosen on an H200 (sm_90a), and every other image inherits
// them unmeasured. Times are microseconds for the forward pass of a 3x3x3 layer in fp16, unless they say otherwise. A
// "room" is a scan of 41,484 voxels, and a "sweep" a LiDAR scan of 28,278.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::convolution::tuning {

// The blocks whose registers fit a multiprocessor. On eight rooms, layers of 32, 64 and 96 channels take 40, 58 and 95
// with two, and 44, 64 and 100 with one. fp32 through `mma.sync` would spill with two.
FATOPS_INLINE constexpr int gather_blocks_per_sm(int tile_n, bool is_fp32_by_mma) {
  return tile_n == 32 || (tile_n <= 96 && !is_fp32_by_mma) ? 2 : 1;
}
// With fewer tiles, a second block only slows the longest one. At 32 channels a sweep, with 1.7 tiles for each
// multiprocessor, takes 9.4 with one block and 10.4 with two; a room, with 2.5, takes 12.1 and 10.5.
constexpr int kMinTilesPerSmForTwoBlocks = 2;
// Tiles with so few offsets are all short. A sweep's 2x2x2 layer from 128 to 96 channels takes 9.3 and 8.0. At
// that width two blocks gain only if all tiles then run at once: the room's takes 11.1 and 12.3.
constexpr int kMaxShortTileOffsets = 8;

// Blocks share a multiprocessor only if each gets so many stages. On eight rooms, a layer of 128 channels takes 124
// with 3 stages, 116 with 4 and 118 with 6.
constexpr int kMinStages = 3;
// For the weight's gradient. The gather takes all that fit, which keeps a second block of its own away.
constexpr int kMaxStages = 4;

// A tile is halved if its blocks, times these columns over its own, do not fill the GPU. At 256 channels on an H100,
// 58 tiles take 46 with 256 columns and 45 with 128, and 21 tiles take 40, 29, and 32 with 64 columns.
constexpr int kStreamKFillColumns = 512;

// With more tiles for each multiprocessor, they are queued. On an H100, with 20 of 128 channels, the queue takes 127,
// fixed turns 157 and stream-K 171. With 8, the queue takes 139 and stream-K 136.
constexpr int kMinQueuedTilesPerSm = 6;

struct StreamKPolicy {
  int min_steps;    // Of a tile that has all the offsets.
  int tile_chunks;  // What a tile's table and epilogue cost, in chunks of K.
};
// On a sweep, with fixed turns / stream-K, 14 steps take 9.4 / 12.1, 27 take 15.0 / 16.6 and 54 take 31 / 26. On a
// room, a layer of 128 channels takes 30.4, 28.9 and 30.1 with costs of 16, 24 and 32.
constexpr StreamKPolicy kStreamKWgmma{36, 24};
// In TF32, that layer takes 56 with a cost of 16 and 49 with 32.
constexpr StreamKPolicy kStreamKWgmmaTf32{36, 32};
// As compute_80 code, 14 steps take 12.5 / 14.5 on a room, and 27 take 22.3 / 19.9.
constexpr StreamKPolicy kStreamKMma{24, 24};
// In fp32, 16 steps take 21.6 / 17.6, and the layer of 128 channels takes 122 with a cost of 16 and 134 with 32.
constexpr StreamKPolicy kStreamKSplitTf32{16, 16};
// The weight's gradient fills what uneven tiles leave idle. Both gradients at 41 steps take 42 / 46 on a room.
constexpr double kStreamKStepsBeforeWeight = 1.5;
// Of a block's range, and of a slice. Coarse levels take the same time with ranges of 4 to 12, and slices of 2 or 4.
constexpr int kMinRangeSteps = 8;
constexpr int kMinSliceSteps = 2;
// With workspace for a smaller fraction of the blocks, stream-K is not used, since it gains 1.25 to 1.35 times on a
// scan's layers of 128 and 256 channels.
constexpr double kMinStreamKBlocks = 0.75;

// The narrow kernel takes kernels of one offset or of several passes, where the other one waits for its table. On a
// room, a 5x5x5 layer from 3 channels takes 22 and not 35, and a 1x1x1 layer from 96 to 20 takes 7.5 and not 9.8. At
// 3x3x3 its longest slab takes 16 and not 10.5, so it wins only in fp32 with so many tiles: 79 and not 84 with 20.
constexpr int kMinNarrowTilesPerSm = 16;
// On eight rooms that 5x5x5 layer takes 90 with 24 warps, 108 with 16 and 144 with 12. The other kernel takes 128.
constexpr int kMinNarrowGatherWarps = 16;

// Those of the weight's gradient are in weight_tuning.h.

// Dense products on an H200 in us, by the kernels here / by cuBLAS, with no epilogue:
//
//     rows x C_in x C_out    fp64        fp32 by split TF32    fp16
//     500 x 32 x 32          6.1 / 2.1   3.2 / 4.5             2.6 / 2.0
//     41,484 x 128 x 96      101 / 38    30 / 36               8.9 / 5.2
//     7,000 x 384 x 256      145 / 33    30 / 38               7.0 / 4.7
//
// So cuBLAS takes what has no tensor-core kernel here, from the smallest size measured. In fp16 it gains no more than
// a second pass for the epilogue would cost: one that only copies a third of the second row's result takes 3.9.
constexpr int64_t kMinCublasProducts = int64_t{500} * 32 * 32;
constexpr int64_t kCublasWorkspaceBytes = int64_t{4} << 20;  // What its manual recommends before sm_90.

}  // namespace fatops::detail::convolution::tuning
