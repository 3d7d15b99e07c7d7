#include "core/description.h"

#include "deform_conv/limits.h"
#include "fatops/deform_conv.h"

namespace fatops::detail {
namespace {

using deformable::kMaxParameter;

DeformConvParams params_of(const Arguments& call) {
  const auto& [stride, padding, dilation] = call.attributes<3>();
  return {{stride.as(0), stride.as(1)}, {padding.as(0), padding.as(1)}, {dilation.as(0), dilation.as(1)}};
}

View in_format_of(const View& model) { return with_channels_last(result_like(model), is_channels_last(model)); }

void check_ranks(const View& input, const View& weight) {
  Operand("input", input).rank(4, "[N, C, H, W]");
  Operand("weight", weight).rank(4, "[O, C / groups, kh, kw]");
}

void infer_forward(Arguments& call) {
  const auto& [input, offset, weight] = call.inputs<3>();
  check_ranks(input, weight);
  const DeformConvParams params = params_of(call);
  const View output =
      result(input, {input.sizes[0], weight.sizes[0], params.output_size(0, input.sizes[2], weight.sizes[2]),
                     params.output_size(1, input.sizes[3], weight.sizes[3])});
  call.output_views[0] = with_channels_last(output, is_channels_last(input));
}

Status run_forward(Arguments& call, const Context& context) {
  const auto& [input, offset, weight, bias, mask] = call.inputs<5>();
  return deform_conv2d({input, offset, weight, bias, mask}, params_of(call), call.output_views[0], context);
}

void infer_backward(Arguments& call) {
  const auto& [grad_output, input, offset, weight, mask] = call.inputs<5>();
  const auto& [stride, padding, dilation, bias_dtype] = call.attributes<4>();
  auto& [grad_input, grad_offset, grad_weight, grad_bias, grad_mask] = call.outputs<5>();
  check_ranks(input, weight);
  grad_input = in_format_of(input);
  grad_offset = in_format_of(offset);
  grad_weight = in_format_of(weight);
  if (bias_dtype.is_given()) grad_bias = result(weight, {weight.sizes[0]}, bias_dtype.as<DType>());
  grad_mask = in_format_of(mask);
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad_output, input, offset, weight, mask] = call.inputs<5>();
  const auto& [grad_input, grad_offset, grad_weight, grad_bias, grad_mask] = call.outputs<5>();
  return deform_conv2d_backward({input, offset, weight, {}, mask}, params_of(call), grad_output,
                                {grad_input, grad_offset, grad_weight, grad_bias, grad_mask}, context);
}

}  // namespace

Family describe_deform_conv() {
  const std::vector geometry{integers("stride", 2, 1, 1, kMaxParameter), integers("padding", 2, 0, 0, kMaxParameter),
                             integers("dilation", 2, 1, 1, kMaxParameter)};
  const fatops_operand input = floats("input"), offset = floats("offset"), weight = floats("weight");
  const fatops_operand mask = optional(floats("mask"));
  return {Operator::deform_conv,
          "deform_conv",
          {{"deform_conv2d",
            {input, offset, weight, optional(floats("bias")), mask},
            geometry,
            {floats("output")},
            infer_forward,
            run_forward,
            true},
           // A `grad_bias` is allocated if `bias_dtype` is given.
           {"deform_conv2d_backward",
            {floats("grad_output"), input, offset, weight, mask},
            joined(geometry, {float_dtype("bias_dtype")}),
            {optional(floats("grad_input")), optional(floats("grad_offset")), optional(floats("grad_weight")),
             optional(floats("grad_bias")), optional(floats("grad_mask"))},
            infer_backward,
            run_backward,
            true}}};
}

}  // namespace fatops::detail
