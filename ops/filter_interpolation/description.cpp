#include "core/description.h"

#include "fatops/filter_interpolation.h"

namespace fatops::detail {
namespace {

void infer_forward(Arguments& call) { call.output_views[0] = result_like(call.input_views[0]); }

Status run_forward(Arguments& call, const Context& context) {
  const auto& [image, flow, filter] = call.inputs<3>();
  return filter_interpolation({image, flow, filter}, call.output_views[0], context);
}

// The image's own gradient does not read the image, so the caller need not have kept it.
FilterInterpolationInputs saved_inputs(const Arguments& call) {
  const auto& [grad_output, image, flow, filter] = call.inputs<4>();
  return {image.present() ? image : grad_output, flow, filter};
}

void infer_backward(Arguments& call) {
  const FilterInterpolationInputs inputs = saved_inputs(call);
  auto& [grad_image, grad_flow, grad_filter] = call.outputs<3>();
  grad_image = result_like(inputs.image);
  grad_flow = result_like(inputs.flow);
  grad_filter = result_like(inputs.filter);
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad_output, image] = call.inputs<2>();
  const auto& [grad_image, grad_flow, grad_filter] = call.outputs<3>();
  if (!image.present() && (grad_flow.present() || grad_filter.present())) {
    reject("image must be an array for the gradients of flow and filter, got none");
  }
  return filter_interpolation_backward(saved_inputs(call), grad_output, {grad_image, grad_flow, grad_filter}, context);
}

}  // namespace

Family describe_filter_interpolation() {
  return {Operator::filter_interpolation,
          "filter_interpolation",
          {{"filter_interpolation",
            {floats("image"), floats("flow"), floats("filter")},
            {},
            {floats("output")},
            infer_forward,
            run_forward},
           {"filter_interpolation_backward",
            {floats("grad_output"), optional(floats("image")), floats("flow"), floats("filter")},
            {},
            {optional(floats("grad_image")), optional(floats("grad_flow")), optional(floats("grad_filter"))},
            infer_backward,
            run_backward}}};
}

}  // namespace fatops::detail
