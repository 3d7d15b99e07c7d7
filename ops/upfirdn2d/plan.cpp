#include "upfirdn2d/plan.h"

#include "core/layout.h"

namespace fatops::detail::resample {
namespace {

const Variant kBands{"bands"};
const Variant kStrips{"strips"};
const Variant kLongFilter{"long_filter"};
const Variant kTiles{"tiles"};

View view_of(const Problem& problem, const Planes& planes, int height, int width) {
  return {planes.elements.data,
          problem.dtype,
          {},
          4,
          {problem.batch, problem.channels, height, width},
          {planes.batch_stride, planes.channel_stride, planes.row_stride, planes.column_stride}};
}

template <typename Test>
bool both_sides(const Problem& problem, const Test& test) {
  return test(view_of(problem, problem.input, problem.y.in, problem.x.in)) &&
         test(view_of(problem, problem.output, problem.y.out, problem.x.out));
}

bool is_channels_last(const View& view) {
  return is_aligned(view.data, 16) && is_contiguous(swap_axes(swap_axes(view, 1, 2), 2, 3));
}

const char* obstacle_to_all(const Problem& problem) {
  if (problem.dtype == DType::f64) return "it does not take fp64";
  if (problem.outputs() == 0 || lesser(problem.x.out, problem.y.out) < kShortestSide) return "the planes are too small";
  return nullptr;
}

const char* obstacle_to_strips(const Problem& problem, bool contiguous) {
  const Axis &x = problem.x, &y = problem.y;
  if (const char* obstacle = obstacle_to_all(problem)) return obstacle;
  if (x.in < kShortestSide || y.in < 1) return "the planes are too small";
  if (x.up != y.up || x.down != y.down || x.taps != y.taps) return "it needs the same factors and taps on both axes";
  if (x.up * int64_t{x.down} > 2) return "it needs (up, down) of (1, 1), (2, 1) or (1, 2)";
  if (x.taps != 4 && (x.taps != 12 || !problem.separable || x.up == x.down))
    return "it needs 4 x 4 taps, or 12 separable ones and a factor of 2";
  if (problem.outputs() > int64_t{INT32_MAX} * 4) return "it needs fewer than 2^33 results";
  if (contiguous) return nullptr;
  const bool interleaved = x.taps == 4 && problem.channels % kInterleavedChannels == 0 &&
                           problem.channels <= INT32_MAX && both_sides(problem, is_channels_last);
  return interleaved ? nullptr : "it needs contiguous arrays, or 4 x 4 taps and channels_last in fours";
}

// Of the contiguous problems that the strips take, those on which the bands are faster.
bool suits_bands(const Problem& problem, const Gpu& gpu) {
  const Axis& x = problem.x;
  // A band counts its elements in 32 bits, from a row that may lie as far above the plane as the padding goes.
  if (problem.y.pad > INT32_MAX / bands::kMostThreads) return false;
  return gpu.image.arch >= kBandsArch && problem.dtype == DType::f32 && x.up == x.down && x.out % 4 != 0 &&
         greater(x.in, x.out) <= bands::kMostThreads && is_aligned(problem.input.elements.data, 16);
}

const char* obstacle_to_long_filter(const Problem& problem) {
  const Axis &x = problem.x, &y = problem.y;
  if (const char* obstacle = obstacle_to_all(problem)) return obstacle;
  if (lesser(x.in, y.in) < 1) return "the planes are too small";
  if (x.up != 1 || x.down != 1 || y.up != 1 || y.down != 1) return "it needs factors of 1";
  if (x.taps > kMostLongTaps) return "it needs at most 240 taps";
  return problem.input.column_stride == 1 && problem.output.column_stride == 1 ? nullptr : "it needs contiguous rows";
}

const char* obstacle_to_tiles(const Problem& pass) {
  if (const char* obstacle = obstacle_to_all(pass)) return obstacle;
  if (pass.input.column_stride != 1 && pass.output.column_stride != 1) return "it needs contiguous rows";
  if (tiles::kWarps % pass.y.up != 0) return "it needs a vertical up of 1, 2, 4 or 8";
  return tile_floats(pass) > tiles::kMostSharedFloats ? "a tile's inputs do not fit shared memory" : nullptr;
}

}  // namespace

Kernel choose_kernel(const Problem& problem, const Gpu& gpu, Refusals& refusals) {
  const bool contiguous = both_sides(problem, is_contiguous);
  if (refusals.admits(kStrips, obstacle_to_strips(problem, contiguous))) {
    if (contiguous && suits_bands(problem, gpu) && refusals.admits(kBands, nullptr)) return Kernel::bands;
    if (!contiguous) return Kernel::strips_4x4_channels_last;
    return problem.x.taps == 4 ? Kernel::strips_4x4 : Kernel::strips_12_taps;
  }
  const bool is_long = needs_two_passes(problem) && refusals.admits(kLongFilter, obstacle_to_long_filter(problem));
  return is_long ? Kernel::long_filter : Kernel::by_passes;
}

bool takes_tiles(const Problem& pass, Refusals& refusals) { return refusals.admits(kTiles, obstacle_to_tiles(pass)); }

bool needs_two_passes(const Problem& problem) {
  const Axis &x = problem.x, &y = problem.y;
  return problem.separable && int64_t{ceil_div(x.taps, x.up)} * ceil_div(y.taps, y.up) > kMostTapsInOnePass;
}

Bands::Bands(const Problem& problem) {
  const int height = problem.y.out, all_parts = ceil_div(height, bands::kThreadRows);
  const int parts = lesser(all_parts, bands::kMostThreads / problem.x.out);
  thread_rows = ceil_div(height, round_up(all_parts, parts));
  rows = parts * thread_rows;
  threads = round_up(parts * problem.x.out, 32);
  // With the three rows below, and the parts of the chunks at both ends.
  shared_bytes = ((rows + size_t{3}) * problem.x.in + 6) * sizeof(float);
}

int steps_per_strip(const Problem& problem, int all_steps, int64_t threads, int stages, const Gpu& gpu) {
  const Axis& x = problem.x;
  const bool is_16_bit_planar = problem.dtype != DType::f32 && problem.output.column_stride == 1;
  const int64_t wanted_threads = int64_t{gpu.multiprocessors} * strips::threads_per_sm(is_16_bit_planar, x.down);
  // Rounded down, so that no few blocks are left over for a further wave.
  const auto count = static_cast<int>(greater<int64_t>(wanted_threads / threads, 1));
  const int most = x.up == x.down ? strips::kMostBlurSteps : strips::kMostSteps;
  int steps = ceil_div(all_steps, count);
  if (problem.dtype == DType::f32 && x.down == 2 && x.taps == 4) {
    steps = lesser(steps, greater(steps / 2, strips::kFp32DownSteps));
  }
  steps = lesser(greater(steps, 2 * stages), most);
  return ceil_div(all_steps, ceil_div(all_steps, steps));
}

int64_t tile_span(const Axis& axis) { return (int64_t{kTileSide - 1} * axis.down + axis.taps - 1) / axis.up + 1; }

int64_t tile_floats(const Problem& problem) {
  return tile_span(problem.y) * tile_span(problem.x) + int64_t{problem.y.taps} * problem.x.taps;
}

}  // namespace fatops::detail::resample
