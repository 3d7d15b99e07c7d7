// The tuned values of the weight's gradient. They were chosen on an H100 or an H200 (sm_90a), and every other image
// inherits them unmeasured. Unless they say otherwise, times are microseconds on an H200 for both gradients of a 3x3x3
// layer in fp16, on tuning.h's room.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::convolution::tuning {

// These are the blocks whose registers fit a multiprocessor, and the grid is one wave of them. On eight rooms and an
// H100, layers of 32, 64, 128 and 256 channels take 86, 123, 220 and 631; with 0.8 waves 90, 131, 223 and 733; and with
// 2 waves 95, 142, 260 and 668. On eight rooms a 5x5x5 layer from 3 channels takes 156 with 3 blocks, and 145 with 4.
FATOPS_INLINE constexpr int narrow_weight_blocks_per_sm(int element_bytes, bool is_thin) {
  return (element_bytes == 2 ? 3 : 2) + (is_thin ? 1 : 0);
}
FATOPS_INLINE constexpr int wide_weight_blocks_per_sm(int tile_n) { return tile_n <= 64 ? 3 : tile_n == 128 ? 2 : 1; }
// Not measured: an H100 runs those kernels only for fp64.
constexpr int kPortableWeightBlocksPerSm = 5;

// Layers of 32, 96 and 128 channels take 18.4, 44.6 and 53.4 with a whole wave, 17.2, 35.7 and 50.3 with 80%, and 17.8,
// 35.7 and 50.7 with 50%. The limit lies between one room and eight, where a whole wave is best.
constexpr int kPartialWavePercent = 75;
constexpr int kMaxRowsPerSmForPartialWave = 384;
// A first layer's gather starts in the room that this leaves. On an H100, a sweep's 5x5x5 layer from 3 channels takes
// 25.3, 24.7, 23.5 and 24.4 with 100, 75, 50 and 35%. In fp32 it gains nothing.
constexpr int kThinWavePercent = 50;

// As compute_80 code, layers of 64, 128 and 256 channels on a dense shell of 310,088 voxels take 356, 925 and 3,547
// with staggered warps, and 368, 938 and 3,702 without.
FATOPS_INLINE constexpr bool staggers_warps(bool has_wgmma, int element_bytes) {
  return !has_wgmma && element_bytes == 2;
}

// Lists with only two or three slices each are cut unevenly. As compute_80 code, the layer of 256 channels takes 3,547,
// 3,560 and 3,367 on that shell with 1, 2 and 4 waves, but 163, 176 and 208 on the room. So it has further waves only
// while each slice has so many entries of the table.
constexpr int kEvenSlicesPerList = 8;
constexpr int kMinEntriesPerSliceForMoreWaves = 30'000;

// The weight's gradient alone, with tiles of 128 and of 256 columns: from 384 channels to 256 it takes 65 and 74, and
// from 256 channels on the shell 1,250 and 1,194.
constexpr int kMinSlicesPerListForWidestTile = 2;
// With `mma.sync` the layer of 256 channels takes 68 and 62 on the room, and 2,563 and 2,030 on the shell.
constexpr int kMinSharedBytesForWidestWeightTile = 160 << 10;

// A strided layer of 64 channels in fp32 takes 35.6 with 128, 40.4 with 256, and 46.2 with 512.
constexpr int kMinPairsPerSlice = 128;
// Tensor cores round their sums toward zero, so a long sum comes out small: on an H100, by 0.9% over 1.3 million pairs
// of fp16. Longer slices than this are summed in rounds, which keeps the loss near that of rounding the result to fp16.
constexpr int64_t kMaxEntriesPerSlice = int64_t{1} << 18;
// Over millions of rows the blocks drift apart, and no longer find each other's rows in the L2 cache. On 3 million
// shuffled voxels of a solid, a layer of 32 channels in fp32 reads 15.2 GB in one launch, 11.7 in 4 and 10.9 in 8. On
// ten shells the weight's gradient of 128 channels takes 3,245 in one, and 2,510, 2,599 and 2,874 in 4, 8 and 32.
// Layers of several tiles are bound by arithmetic, and lose up to 15% by waiting.
constexpr int64_t kOperandBytesPerRound = int64_t{160} << 20;
// Not measured: the 8 lists of a strided layer share few rows.
constexpr int kMinListsToKeepStep = 9;
// Of the longest list. A layer of 128 channels takes 58.0 with 11, 53.4 with 22 and 53.3 with 44; one of 32 takes 18.3,
// 18.4 and 18.8.
constexpr int kSlicesPerSumThread = 22;

// Not varied: no layer of the benchmarks has a bias.
constexpr int kRowsPerBiasGroup = 256;
constexpr int kBiasGroupsPerSm = 4;

}  // namespace fatops::detail::convolution::tuning
