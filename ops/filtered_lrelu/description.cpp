#include "core/description.h"

#include "fatops/filtered_lrelu.h"
#include "upfirdn2d/limits.h"

namespace fatops::detail {
namespace {

using namespace resample;

FilteredLreluParams params_of(const Arguments& call) {
  const auto& [up, down, padding, gain, slope, clamp, flip_filter] = call.attributes<7>();
  return {up.as(),
          down.as(),
          padding.as(0),
          padding.as(1),
          padding.as(2),
          padding.as(3),
          flip_filter.as<bool>(),
          gain.as<double>(),
          slope.as<double>(),
          clamp.as<double>()};
}

View row_major_result(const Arguments& call) {
  const auto& [x, b, fu, fd] = call.inputs<4>();
  Operand("x", x).rank(4, "[N, C, H, W]");
  const FilteredLreluParams params = params_of(call);
  const FilterSize up = filter_size("fu", fu), down = filter_size("fd", fd);
  return result(x, {x.sizes[0], x.sizes[1], params.output_height(bounded(x.sizes[2]), up.height, down.height),
                    params.output_width(bounded(x.sizes[3]), up.width, down.width)});
}

void infer_forward(Arguments& call) {
  const auto& [x, b, fu, fd] = call.inputs<4>();
  auto& [y, pieces] = call.outputs<2>();
  y = with_channels_last(row_major_result(call), is_channels_last(x));
  if (b.present() && (b.rank != 1 || b.sizes[0] != x.sizes[1])) {
    reject("b must have shape [", x.sizes[1], "], the number of channels of x, got ", shape_text(b));
  }
  const FilteredLreluParams params = params_of(call);
  const FilterSize down = filter_size("fd", fd);
  // Sizes whose product could overflow get no pieces, and are refused when the call is checked.
  double samples = static_cast<double>(x.sizes[0]) * static_cast<double>(x.sizes[1]);
  samples *= static_cast<double>(y.sizes[2] * params.down + down.height + 16);
  samples *= static_cast<double>(y.sizes[3] * params.down + down.width + 32);
  const bool is_valid = samples > 0 && samples < 0x1p60 && y.sizes[2] > 0 && y.sizes[3] > 0;
  pieces = result(x, {is_valid ? filtered_lrelu_piece_bytes(y, fd, params.down) : 0}, DType::u8);
}

Status run_forward(Arguments& call, const Context& context) {
  const auto& [x, b, fu, fd] = call.inputs<4>();
  const auto& [y, pieces] = call.outputs<2>();
  return filtered_lrelu(x, {fu, fd}, b, params_of(call), y, pieces, context);
}

void infer_scaled(Arguments& call) { call.output_views[0] = with_channels_last(row_major_result(call), true); }

Status run_scaled(Arguments& call, const Context& context) {
  const auto& [x, b, fu, fd, input_scale, output_scale] = call.inputs<6>();
  return filtered_lrelu_scaled(x, {fu, fd}, b, {input_scale, output_scale}, params_of(call), call.output_views[0],
                               context);
}

Status run_tangent(Arguments& call, const Context& context) {
  const auto& [x, b, fu, fd, pieces] = call.inputs<5>();
  return filtered_lrelu_tangent(x, {fu, fd}, b, pieces, params_of(call), call.output_views[0], context);
}

void infer_backward(Arguments& call) {
  const auto& [grad_y] = call.inputs<1>();
  const auto& [up, down, padding, gain, slope, clamp, flip_filter, input_size, bias_dtype] = call.attributes<9>();
  auto& [grad_x, grad_b] = call.outputs<2>();
  Operand("grad_y", grad_y).rank(4, "[N, C, H, W]");
  grad_x = result(grad_y, {grad_y.sizes[0], grad_y.sizes[1], input_size.as(0), input_size.as(1)});
  grad_x = with_channels_last(grad_x, is_channels_last(grad_y));
  if (bias_dtype.is_given()) grad_b = result(grad_y, {grad_y.sizes[1]}, bias_dtype.as<DType>());
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad_y, fu, fd, pieces] = call.inputs<4>();
  const auto& [grad_x, grad_b] = call.outputs<2>();
  return filtered_lrelu_backward(grad_y, {fu, fd}, pieces, params_of(call), grad_x, grad_b, context);
}

}  // namespace

Family describe_filtered_lrelu() {
  const std::vector inputs{floats("x"), optional(floats("b")), optional(floats("fu")), optional(floats("fd"))};
  const std::vector attributes{integer("up", 1, 1, kMaxFactor),
                               integer("down", 1, 1, kMaxFactor),
                               integers("padding", 4, 0, -kMaxPadding, kMaxPadding),
                               real("gain", M_SQRT2),
                               real("slope", 0.2),
                               real("clamp", kNoClamp),
                               boolean("flip_filter")};
  const fatops_operand y = floats("y"), pieces = indices("pieces");
  return {Operator::filtered_lrelu,
          "filtered_lrelu",
          {{"filtered_lrelu", inputs, attributes, {y}, infer_forward, run_forward},
           {"filtered_lrelu_with_pieces", inputs, attributes, {y, pieces}, infer_forward, run_forward},
           {"filtered_lrelu_tangent", joined(inputs, {pieces}), attributes, {y}, infer_forward, run_tangent},
           {"filtered_lrelu_scaled",
            joined(inputs, {floats("input_scale"), optional(floats("output_scale"))}),
            attributes,
            {y},
            infer_scaled,
            run_scaled},
           // `input_size` is x's (height, width). There is a `grad_b` if `bias_dtype` is given.
           {"filtered_lrelu_backward",
            {floats("grad_y"), optional(floats("fu")), optional(floats("fd")), pieces},
            joined(attributes, {integers("input_size", 2, 0, 0, kMaxUpsampled), float_dtype("bias_dtype")}),
            {floats("grad_x"), optional(floats("grad_b"))},
            infer_backward,
            run_backward}}};
}

}  // namespace fatops::detail
