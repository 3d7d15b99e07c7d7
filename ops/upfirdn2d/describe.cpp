#include "upfirdn2d/describe.h"

#include "core/checks.h"
#include "upfirdn2d/limits.h"

namespace fatops::detail::resample {
namespace {

Axis describe_axis(const char* name, const Resampling& resampling, int64_t size, const char* filter_name,
                   int64_t taps) {
  expect_in_range("up", resampling.up, 1, kMaxFactor);
  expect_in_range("down", resampling.down, 1, kMaxFactor);
  expect_in_range("padding", resampling.pad_before, -kMaxPadding, kMaxPadding);
  expect_in_range("padding", resampling.pad_after, -kMaxPadding, kMaxPadding);
  if (taps < 1 || taps > kMaxTaps)
    reject("each size of ", filter_name, " must be between 1 and ", kMaxTaps, ", got ", taps);
  if (size > kMaxUpsampled / resampling.up) {
    reject("the input's ", name, " times up must be at most ", kMaxUpsampled, ", got ", size, " x ", resampling.up);
  }
  const int64_t out = resampling.output_size(size, taps);
  if (out < 1) {
    reject("the upsampled and padded ", name, " must be at least the ", filter_name, "'s ", taps, " taps, got ",
           size * resampling.up + resampling.pad_before + resampling.pad_after);
  }
  return {resampling.up,          resampling.down,        resampling.pad_before,
          static_cast<int>(taps), static_cast<int>(size), static_cast<int>(out)};
}

}  // namespace

Problem describe(const View& input, const char* filter_name, const View& filter, const Upfirdn2dParams& params) {
  Operand::optional(filter_name, filter).floating().on(input.device);
  if (filter.present() && filter.rank != 1) Operand(filter_name, filter).rank(2, "[taps] or [height, width]");
  Problem problem{};
  problem.batch = input.sizes[0];
  problem.channels = input.sizes[1];
  problem.x = describe_axis("width", params.x, input.sizes[3], filter_name,
                            filter.present() ? filter.sizes[filter.rank - 1] : 1);
  problem.y = describe_axis("height", params.y, input.sizes[2], filter_name, filter.present() ? filter.sizes[0] : 1);
  problem.dtype = input.dtype;
  problem.separable = filter.rank == 1;
  problem.reversed = !params.flip_filter;
  problem.gain = params.gain;
  return problem;
}

Problem adjoint(Problem problem) {
  for (Axis* axis : {&problem.x, &problem.y}) {
    *axis = {axis->down, axis->up, axis->taps - 1 - axis->pad, axis->taps, axis->out, axis->in};
  }
  problem.reversed = !problem.reversed;
  return problem;
}

Planes planes_of(const View& view) {
  return {any_floats(view), view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

}  // namespace fatops::detail::resample
