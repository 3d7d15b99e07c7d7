#include "core/description.h"

#include "core/numeric.h"
#include "fatops/flow_projection.h"

namespace fatops::detail {
namespace {

void infer_forward(Arguments& call) {
  const auto& [flow] = call.inputs<1>();
  const auto& [fill_holes, output_dtype] = call.attributes<2>();
  auto& [output, count] = call.outputs<2>();
  Operand("flow", flow).rank(4, "[N, 2, H, W]");
  output = result_like(flow);
  output.dtype = output_dtype.value_or(flow.dtype);
  count = result(flow, {flow.sizes[0], 1, flow.sizes[2], flow.sizes[3]}, accumulator_dtype(flow.dtype));
}

Status run_forward(Arguments& call, const Context& context) {
  const auto& [flow, weight] = call.inputs<2>();
  const auto& [fill_holes] = call.attributes<1>();
  const auto& [output, count] = call.outputs<2>();
  return flow_projection({flow, weight}, fill_holes.as<bool>(), {output, count}, context);
}

void infer_backward(Arguments& call) {
  const auto& [grad_output, flow, weight] = call.inputs<3>();
  auto& [grad_flow, grad_weight] = call.outputs<2>();
  grad_flow = result_like(flow);
  grad_weight = result_like(weight);
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad_output, flow, weight, output, count] = call.inputs<5>();
  const auto& [grad_flow, grad_weight] = call.outputs<2>();
  return flow_projection_backward({flow, weight}, {output, count}, grad_output, {grad_flow, grad_weight}, context);
}

}  // namespace

Family describe_flow_projection() {
  const fatops_operand flow = floats("flow"), weight = optional(floats("weight"));
  return {Operator::flow_projection,
          "flow_projection",
          {{"flow_projection",
            {flow, weight},
            {boolean("fill_holes"), float_dtype("output_dtype")},
            {floats("output"), optional(floats("count"))},
            infer_forward,
            run_forward},
           {"flow_projection_backward",
            {floats("grad_output"), flow, weight, optional(floats("output")), floats("count")},
            {},
            {optional(floats("grad_flow")), optional(floats("grad_weight"))},
            infer_backward,
            run_backward}}};
}

}  // namespace fatops::detail
