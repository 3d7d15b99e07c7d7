#include "fatops/filtered_lrelu.h"

#include <cmath>

#include "core/description.h"
#include "filtered_lrelu/problem.h"
#include "upfirdn2d/describe.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::filtered;

struct Named {
  const char* name;
  const View& view;
};

struct Operands {
  Named near_side;  // In the shape of x.
  Named far_side;   // In the shape of y.
  Named per_channel;
  const FilteredLreluFilters& filters;
  const View& pieces;
  FilteredLreluScales scales{};
};

void check_activation(const FilteredLreluParams& params) {
  if (!(params.gain > 0) || std::isinf(params.gain)) reject("gain must be finite and above 0, got ", params.gain);
  if (!(params.slope >= 0) || std::isinf(params.slope))
    reject("slope must be finite and at least 0, got ", params.slope);
  if (!(params.clamp >= 0)) reject("clamp must be at least 0, got ", params.clamp);
}

// The forward problem, without its addresses.
Problem describe(const Operands& operands, const FilteredLreluParams& params, Mode mode) {
  const View& x = operands.near_side.view;
  const View& y = operands.far_side.view;
  Operand(operands.near_side.name, x).floating().rank(4, "[N, C, H, W]");
  check_activation(params);
  Problem problem{};
  problem.mode = mode;
  problem.slope = params.slope;
  problem.clamp = params.clamp;
  problem.up = resample::describe(x, "up filter", operands.filters.up,
                                  {{params.up, 1, params.pad_left, params.pad_right},
                                   {params.up, 1, params.pad_top, params.pad_bottom},
                                   params.flip_filter});
  View samples = x;
  samples.sizes[2] = problem.up.y.out;
  samples.sizes[3] = problem.up.x.out;
  problem.down = resample::describe(samples, "down filter", operands.filters.down,
                                    {{1, params.down}, {1, params.down}, params.flip_filter});
  // Samples that reach no output are not computed.
  const auto used = [](const Axis& axis) { return (axis.out - 1) * axis.down + axis.taps; };
  problem.up.x.out = problem.down.x.in = used(problem.down.x);
  problem.up.y.out = problem.down.y.in = used(problem.down.y);

  Operand(operands.far_side.name, y)
      .shape({x.sizes[0], x.sizes[1], problem.down.y.out, problem.down.x.out})
      .dtype(x.dtype)
      .on(x.device);
  if (const auto& [before, after] = operands.scales; before.present()) {
    Operand("input_scale", before).floating().shape({x.sizes[0], kAnySize}).on(x.device);
    if (before.sizes[1] > x.sizes[1])
      reject("input_scale must have at most the ", x.sizes[1], " channels of x, got shape ", shape_text(before));
    Operand::optional("output_scale", after).floating().shape_of(before).on(x.device);
    problem.up.channels = problem.down.channels = before.sizes[1];
    problem.spare_channels = x.sizes[1] - before.sizes[1];
  }
  const int64_t channels = problem.up.channels;
  Operand::optional(operands.per_channel.name, operands.per_channel.view).floating().shape({channels}).on(x.device);
  if (mode == Mode::activate) return problem;

  View plane = y;
  plane.sizes[0] = plane.sizes[1] = 1;
  problem.piece_bytes = filtered_lrelu_piece_bytes(plane, operands.filters.down, params.down);
  int64_t bytes = 0;
  if (__builtin_mul_overflow(problem.piece_bytes, problem.planes(), &bytes)) {
    reject("pieces must be addressable, got ", problem.planes(), " planes of ", problem.piece_bytes, " bytes");
  }
  Operand("pieces", operands.pieces).dtype(DType::u8).shape({bytes}).on(x.device);
  return problem;
}

Status run(const char* function, const Operands& operands, const FilteredLreluParams& params, Mode mode, bool backward,
           const Context& context) {
  Problem problem = describe(operands, params, mode);
  const Named& from = backward ? operands.far_side : operands.near_side;
  const Named& to = backward ? operands.near_side : operands.far_side;
  Operand(to.name, to.view).writable();
  if (backward) Operand::optional(operands.per_channel.name, operands.per_channel.view).writable();
  if (mode == Mode::record) Operand("pieces", operands.pieces).writable();

  Call call(function, Operator::filtered_lrelu, from.view, context);
  problem.up.filter = any_floats(call.input(operands.filters.up));
  problem.down.filter = any_floats(call.input(operands.filters.down));
  if (backward) {
    const Stage up = resample::adjoint(problem.down);
    problem.down = resample::adjoint(problem.up);
    problem.up = up;
    problem.sums = any_floats(call.output(operands.per_channel.view));
  } else {
    problem.bias = any_floats(call.input(operands.per_channel.view));
  }
  // In either direction the samples then have the input's magnitude, which matters where they are held in fp16.
  const auto square = [](double factor) { return factor * factor; };
  problem.up.gain = params.gain * square(problem.up.x.up);
  problem.down.gain = square(params.up) / square(problem.up.x.up);
  Sides sides{from.view, to.view};
  if (operands.scales.input.present()) {
    sides = {call.input_as(from.view, with_channels_last(from.view, true)),
             call.output_as(to.view, with_channels_last(to.view, true))};
    problem.input_scales = any_floats(call.input(operands.scales.input, accumulator_dtype(from.view.dtype)));
    problem.output_scales = any_floats(call.input(operands.scales.output, accumulator_dtype(from.view.dtype)));
  }
  problem.up.input = resample::planes_of(sides.input);
  problem.down.output = resample::planes_of(sides.output);
  problem.pieces =
      static_cast<uint8_t*>((mode == Mode::record ? call.output(operands.pieces) : call.input(operands.pieces)).data);
  return call.run([&](auto isa) { filter_cpu<isa>(problem, call); }, [&] { filter_cuda(problem, sides, call); });
}

}  // namespace

Status filtered_lrelu(const View& x, const FilteredLreluFilters& filters, const View& bias,
                      const FilteredLreluParams& params, const View& y, const View& pieces, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Mode mode = pieces.present() ? Mode::record : Mode::activate;
    return run(function, {{"x", x}, {"y", y}, {"bias", bias}, filters, pieces}, params, mode, false, context);
  });
}

Status filtered_lrelu_scaled(const View& x, const FilteredLreluFilters& filters, const View& bias,
                             const FilteredLreluScales& scales, const FilteredLreluParams& params, const View& y,
                             const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Operand("input_scale", scales.input).rank(2, "[N, C]");
    const View no_pieces;
    const Operands operands{{"x", x}, {"y", y}, {"bias", bias}, filters, no_pieces, scales};
    return run(function, operands, params, Mode::activate, false, context);
  });
}

Status filtered_lrelu_backward(const View& grad_y, const FilteredLreluFilters& filters, const View& pieces,
                               const FilteredLreluParams& params, const View& grad_x, const View& grad_bias,
                               const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Operands operands{{"grad_x", grad_x}, {"grad_y", grad_y}, {"grad_bias", grad_bias}, filters, pieces};
    return run(function, operands, params, Mode::replay, true, context);
  });
}

Status filtered_lrelu_tangent(const View& x_change, const FilteredLreluFilters& filters, const View& bias_change,
                              const View& pieces, const FilteredLreluParams& params, const View& y_change,
                              const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Operands operands{
        {"x_change", x_change}, {"y_change", y_change}, {"bias_change", bias_change}, filters, pieces};
    return run(function, operands, params, Mode::replay, false, context);
  });
}

}  // namespace fatops
