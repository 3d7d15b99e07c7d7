// The tuned values of sparse convolution on GPUs.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::convolution::tuning {

FATOPS_INLINE constexpr int gather_blocks_per_sm(int tile_n) { return tile_n == 32 ? 3 : tile_n <= 128 ? 2 : 1; }
constexpr int kMaxStages = 4;
constexpr int kMinStages = 3;
constexpr int kNarrowBlocksPerSmToDropAStage = 8;

struct SplitKPolicy {
  int min_steps;
  double max_waves;
  double extra_waves;
  double slot_waves;
};
constexpr SplitKPolicy kSplitK16Bit{24, 1.5, 0.7, 1.4};
constexpr SplitKPolicy kSplitKTf32{24, 1.5, 1, 2};
constexpr SplitKPolicy kSplitKSplitTf32{8, 4, 2, 4};

FATOPS_INLINE constexpr int narrow_weight_blocks_per_sm(int element_bytes) { return element_bytes == 2 ? 3 : 2; }
FATOPS_INLINE constexpr int wide_weight_blocks_per_sm(int tile_n) { return tile_n <= 64 ? 3 : tile_n == 128 ? 2 : 1; }
FATOPS_INLINE constexpr int wide_weight_pair_batch(int tile_n) { return tile_n <= 128 ? 1024 : 2048; }
constexpr int kPortableWeightBlocksPerSm = 5;
constexpr int kMinPairsPerSlice = 1024;
constexpr int kPairsPerTurn = 32;
constexpr int kRowsPerBiasGroup = 256;
constexpr int kBiasGroupsPerSm = 4;
constexpr int reduction_columns(int width) { return width >= 16384 ? 256 : width >= 4096 ? 128 : 32; }

constexpr int64_t kMinCublasProducts = int64_t{1} << 22;
constexpr int64_t kCublasWorkspaceBytes = int64_t{4} << 20;

}  // namespace fatops::detail::convolution::tuning
