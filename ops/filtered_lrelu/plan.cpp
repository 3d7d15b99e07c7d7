#include "filtered_lrelu/plan.h"

#include "core/layout.h"
#include "filtered_lrelu/tuning.h"

namespace fatops::detail::filtered {
namespace {

const Variant kChannelsLast{"interleaved_tensor_cores"};
const Variant kStrips{"strips"};
const Variant kTensorCores{"tensor_cores"};

const char* obstacle_to_both(const Problem& problem) {
  const Stage &up = problem.up, &down = problem.down;
  if (problem.planes() == 0 || lesser(up.x.in, up.y.in) == 0 || lesser(down.x.out, down.y.out) == 0)
    return "the operands are empty";
  const auto has_factors = [&](int up_by, int down_by) { return up.x.up == up_by && down.x.down == down_by; };
  if (!has_factors(2, 2) && !has_factors(4, 2) && !has_factors(2, 4))
    return "it needs (up, down) of (2, 2), (4, 2) or (2, 4)";
  if (greater(up.x.taps, up.y.taps) > kTapsPerPhase * up.x.up ||
      greater(down.x.taps, down.y.taps) > kTapsPerPhase * down.x.down) {
    return "it needs at most 6 taps for each unit of a factor";
  }
  return nullptr;
}

// A sample that overflows fp16 is clamped like any other, and then nothing shows that it did. So the clamp must be the
// right answer for all that overflow, or be infinite in fp16 itself. A slope of 0 makes NaN of them, which does show.
bool would_hide_overflow(const Problem& problem) {
  constexpr double kLargestHalf = 65504, kRoundsToInfinity = 65520;
  return problem.up.dtype == DType::f16 && problem.slope > 0 && problem.clamp > problem.slope * kLargestHalf &&
         problem.clamp < kRoundsToInfinity;
}

const char* obstacle_to_products(const Problem& problem, const Gpu& gpu) {
  const Axis &input = problem.up.x, &output = problem.down.x;
  if (gpu.image.arch < kTensorCoreArch) return "it needs an image from sm_80";
  if (size_of(problem.up.dtype) != 2) return "it needs fp16 or bf16";
  if (const char* obstacle = obstacle_to_both(problem)) return obstacle;
  if (greater(input.in, output.out) >= 1 << 30) return "it needs widths under 2^30";
  if (problem.slope > 1) return "it needs a slope of at most 1";
  // The gain goes into the taps, which must stay well inside the range of fp16.
  const double gain = problem.up.gain / input.up / input.up;
  if (gain < 0x1p-4 || gain > 0x1p8) return "it needs a gain from 1/16 to 256";
  if (would_hide_overflow(problem)) return "in fp16 it needs a clamp of at most 65504 times the slope";
  return nullptr;
}

const char* obstacle_to_tensor_cores(const Problem& problem, const Gpu& gpu) {
  if (const char* obstacle = obstacle_to_products(problem, gpu)) return obstacle;
  return problem.up.x.in % 2 != 0 || problem.down.x.out % 2 != 0 ? "it needs even widths" : nullptr;
}

bool has_whole_vectors(const Planes& planes) {
  return (planes.batch_stride | planes.row_stride | planes.column_stride) % channels_last::kVector == 0 &&
         is_aligned(planes.elements.data, 16);
}

const char* obstacle_to_channels_last(const Problem& problem, const Gpu& gpu) {
  if (const char* obstacle = obstacle_to_products(problem, gpu)) return obstacle;
  if (problem.mode != Mode::activate) return "it does not serve gradients";
  if (problem.down.x.down != 2 || !problem.up.separable) return "it needs a 1-D up filter and a down of 2";
  if ((problem.up.channels + problem.spare_channels) % channels_last::kVector != 0 ||
      !has_whole_vectors(problem.up.input) || !has_whole_vectors(problem.down.output))
    return "it needs pixels of whole, aligned 16-byte vectors";
  return gpu.shared_bytes_per_block < channels_last::kMostSharedBytes ? "it needs 84 KB of shared memory" : nullptr;
}

const char* obstacle_to_strips(const Problem& problem) {
  if (problem.up.dtype == DType::f64) return "it does not take fp64";
  if (const char* obstacle = obstacle_to_both(problem)) return obstacle;
  if ((!problem.up.separable && problem.up.x.up != 2) || (!problem.down.separable && problem.down.x.down != 2))
    return "it needs a 1-D filter for a factor of 4";
  return nullptr;
}

}  // namespace

Kernel choose_kernel(const Problem& problem, const Gpu& gpu, Refusals& refusals) {
  const bool is_interleaved = problem.up.input.channel_stride == 1 && problem.down.output.channel_stride == 1;
  if (is_interleaved && refusals.admits(kChannelsLast, obstacle_to_channels_last(problem, gpu)))
    return Kernel::channels_last;
  if (refusals.admits(kTensorCores, obstacle_to_tensor_cores(problem, gpu))) return Kernel::tensor_cores;
  return refusals.admits(kStrips, obstacle_to_strips(problem)) ? Kernel::strips : Kernel::general;
}

bool has_short_filter(const Problem& problem) {
  const Stage &up = problem.up, &down = problem.down;
  return lesser(up.x.taps, up.y.taps) < kTapsPerPhase * up.x.up ||
         lesser(down.x.taps, down.y.taps) < kTapsPerPhase * down.x.down;
}

int rows_per_segment(int rows, int64_t warps, const Gpu& gpu) {
  const int64_t wanted = ceil_div(int64_t{strips::kWantedWarpsPerSm} * gpu.multiprocessors, warps);
  const auto segments = static_cast<int>(lesser<int64_t>(wanted, greater(rows / strips::kFewestRows, 1)));
  return round_up(ceil_div(rows, segments), 2);
}

int blocks_per_segment(int blocks, int64_t warps, const Gpu& gpu) {
  const int64_t wanted = ceil_div(int64_t{tensor_cores::kWantedWarpsPerSm} * gpu.multiprocessors, warps);
  return ceil_div(blocks, static_cast<int>(lesser<int64_t>(wanted, ceil_div(blocks, tensor_cores::kFewestBlocks))));
}

int blocks_per_channels_last_segment(int blocks, int64_t columns, const Gpu& gpu) {
  const auto steps = [&](int length) {
    return ceil_div(columns * ceil_div(blocks, length), gpu.multiprocessors) * (length + channels_last::kStartSteps);
  };
  int best = blocks;
  for (int segments = 2; segments <= lesser(blocks, gpu.multiprocessors); ++segments) {
    if (steps(ceil_div(blocks, segments)) < steps(best)) best = ceil_div(blocks, segments);
  }
  return best;
}

}  // namespace fatops::detail::filtered
