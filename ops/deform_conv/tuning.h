// The tuned values of deformable convolution's GPU kernels.
//
// They were measured on an H100 (sm_90a), and every other image inherits them unmeasured. Times are microseconds for
// the cases of `fatops bench`, in fp16 unless they say otherwise, and in the pass that the value serves.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::deformable::tuning {

// A tile's pixels run down a strip of the image this wide. With 16, 64 and 128, bevformer_stage4 takes 118, 113 and
// 112, and centernet_128 takes 14.9, 14.7 and 15.5.
constexpr int kStripWidth = 64;
// More stages leave less of the L1 cache for the corners: bevformer_stage3 takes 129 with 2 and 132 with 3.
constexpr int kStages = 2;
// Of the weight alone, where the samples stay in registers. bevformer_stage4 in TF32 takes 186 with 3 and 194 with 4.
// That kernel takes 183 as it is, and 184 to 186 if its warpgroups take turns or interpolate during their own products.
// With whole lines for eight lanes and shuffles into the fragments it takes 210, and through shared memory 207.
constexpr int kWeightStages = 3;
// In TF32, a layer of 256 channels at 32 x 32 has 4.4 of them. It takes 23.1 with 256 columns and 20.1 with 128.
constexpr int kLeastStepsPerSmForWidestTile = 8;
// The table holds every tap of a kernel up to 4 x 4. A larger one, or several offset groups, stream through these
// slots. With 8 and 12, edvr in TF32 takes 208 and 200, and basicvsr, whose steps have 8 samples, 174 and 193. Other
// images than sm_90a may have no room for 12.
constexpr int kMostTapsKept = 16;
constexpr int streamed_slots(bool is_specialised, int sample_chunks) {
  return is_specialised && sample_chunks > 1 ? 12 : 8;
}
// These two are what the registers allow. Loading a step ahead as well spills, and takes bevformer_stage3 in TF32 from
// 219 to 242. With 8 and 16 sampling warps, edvr takes 147 and 135.
FATOPS_INLINE constexpr int lockstep_blocks_per_sm(int arch, int tile_n) { return tile_n <= 64 || arch == 90 ? 2 : 1; }
FATOPS_INLINE constexpr int sampling_warps(int tile_n) { return tile_n <= 128 ? 16 : 8; }

// Split-K's costs, in steps of the mainloop. With the slices that they choose, and with none, bevformer_stage4 takes
// 113 and 181, and centernet_32 takes 14.3 and 39. No other number of slices up to 8 was 3% quicker.
constexpr double kStepsToStartABlock = 3;
constexpr double kStepsToAddSlices = 3;
constexpr double kStepsForAWaveOfPartials = 2;

// The columns that are in memory at once. Forward, through cuBLAS, bevformer_stage3 in fp32 takes 2,907, 1,758 and
// 1,426 with 8, 32 and 128 MB. Backward it takes 557 with 32 MB, and 436 when all of them fit.
constexpr int64_t kForwardColumnBytes = int64_t{32} << 20;
constexpr int64_t kBackwardColumnBytes = int64_t{384} << 20;
constexpr int64_t kCublasWorkspaceBytes = int64_t{32} << 20;  // What its manual recommends for sm_90.

// Unsorted and sorted, centernet_128 takes 93 and 75, with offset groups of 64 channels; edvr takes 710 and 1,244, with
// 16. centernet_32, with 2.4 million elements, takes 38.6 and 37.9.
constexpr int kLeastSortedChannels = 32;
constexpr int64_t kLeastSortedElements = int64_t{2} << 20;

// With runs of 4, 8, 16 and 32 samples, bevformer_stage3 takes 515, 454, 436 and 441. Unsorted, edvr takes 731, 710 and
// 737 with 4, 8 and 32. Runs are shorter if they would leave a multiprocessor fewer warps than this.
constexpr int kLongestSortedRun = 16;
constexpr int kLongestRun = 8;
constexpr int kWarpsPerSmForLongRuns = 32;
// In samples. bevformer_stage3 takes 452, 436 and 436 with 1, 3 and 6.
constexpr int kPrefetchDistance = 3;

// Tensor cores round their sums toward zero, so a long sum comes out small: the weight's gradient by 0.22% over 350,000
// pixels, and by 0.87% over 1.4 million.
constexpr int kMostPixelsPerSum = 1 << 17;
// Sliced, the groups take a launch each. On an H200, two images of 128 x 128 with 64 channels in 2 groups then take 131
// and not 160, and in TF32 201 and not 477. With 16 groups and 64 slices, fp16 loses 6% and TF32 gains 30%. No other
// values have been measured.
constexpr int kWavesOfSlices = 2;
constexpr int kLeastPixelsPerSlice = 2048;
constexpr int kLeastSlicesPerGroup = 4;

// The model by which the weight's gradient is sliced for cuBLAS. No alternative has been measured.
constexpr int kMostEvenSlices = 6;
constexpr int kPixelsToWriteATile = 256;

}  // namespace fatops::detail::deformable::tuning
