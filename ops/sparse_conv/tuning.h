// The tuned values of sparse convolution on GPUs. They were chosen on an H100 or an H200 (sm_90a), and every other
// image inherits them unmeasured. A "room" is a scan of 41,484 voxels, and "the U-Net" is the sum of the kernels' times
// of MinkUNet34C's 63 convolutions in fp16 on an H200.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::convolution::tuning {

// With three blocks of 64 or 96 columns, and so two stages, the U-Net took 1,660 us on a room and not 1,496. On eight
// rooms it took 6,322 and not 6,404.
FATOPS_INLINE constexpr int gather_blocks_per_sm(int tile_n) { return tile_n == 32 ? 3 : tile_n <= 128 ? 2 : 1; }
// On a room, the U-Net took 1,617 us with 2 stages everywhere, 1,510 with 3, 1,556 with 4, and 1,496 with this range.
constexpr int kMaxStages = 4;
constexpr int kMinStages = 3;
// A layer of 32 channels takes 12.1 us with 2 stages and 10.4 with 3 on one room, but 47 and 58 on eight.
constexpr int kNarrowBlocksPerSmToDropAStage = 8;

// A wave is the blocks that the GPU holds at once. The slower the arithmetic, the more an even load is worth.
struct SplitKPolicy {
  int min_steps;       // Of a slice, which must pay for its sums' trip through memory.
  double max_waves;    // Of tiles. More are not split.
  double extra_waves;  // Of blocks for later slices.
  double slot_waves;   // Of partial sums.
};
// On a room, with tiles of 64 columns, the U-Net took 1,698 us with no split, 1,615 with these waves, 1,710 with half
// the slots, and 1,759 with 1.2 and 2.
constexpr SplitKPolicy kSplitK16Bit{24, 1.5, 0.7, 1.4};
constexpr SplitKPolicy kSplitKTf32{24, 1.5, 1, 2};
// A room's layer of 128 channels took 343 us with no split, and 208 with one.
constexpr SplitKPolicy kSplitKSplitTf32{8, 4, 2, 4};
// With less room for partial sums, nothing is split. The U-Net's coarsest layers took 533 us whole, 507 with this room,
// and 628 with 0.45 waves.
constexpr double kMinSlotWaves = 0.7;
// With a schedule the tiles are counted already. MinkUNet34C on a LiDAR sweep took 1.50 ms with this, and 1.65 with 24.
constexpr int kMinScheduledSteps = 12;

// The weight's gradient. With these, the backward pass of a room's layer of 32, 64, 128 and 256 channels takes 20, 31,
// 59 and 126 us in fp16 on an H200. No times of other values were kept.
FATOPS_INLINE constexpr int narrow_weight_blocks_per_sm(int element_bytes) { return element_bytes == 2 ? 3 : 2; }
FATOPS_INLINE constexpr int wide_weight_blocks_per_sm(int tile_n) { return tile_n <= 64 ? 3 : tile_n == 128 ? 2 : 1; }
FATOPS_INLINE constexpr int wide_weight_pair_batch(int tile_n) { return tile_n <= 128 ? 1024 : 2048; }
constexpr int kPortableWeightBlocksPerSm = 5;
constexpr int kMinPairsPerSlice = 1024;
constexpr int kPairsPerTurn = 32;
constexpr int kRowsPerBiasGroup = 256;
constexpr int kBiasGroupsPerSm = 4;
constexpr int reduction_columns(int width) { return width >= 16384 ? 256 : width >= 4096 ? 128 : 32; }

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
