#include "core/description.h"

#include "correlation/limits.h"
#include "fatops/correlation.h"

namespace fatops::detail {
namespace {

using cost_volume::kMaxParameter;

CorrelationParams params_of(const Arguments& call) {
  const auto& [max_displacement, kernel_size, stride1, stride2, padding] = call.attributes<5>();
  return {padding.value_or(max_displacement.as() + kernel_size.as() / 2), kernel_size.as(), max_displacement.as(),
          stride1.as(), stride2.as()};
}

void infer_forward(Arguments& call) {
  const auto& [a] = call.inputs<1>();
  Operand("a", a).rank(4, "[N, C, H, W]");
  const CorrelationParams params = params_of(call);
  call.output_views[0] =
      result(a, {a.sizes[0], params.output_channels(), params.output_size(a.sizes[2]), params.output_size(a.sizes[3])});
}

Status run_forward(Arguments& call, const Context& context) {
  const auto& [a, b] = call.inputs<2>();
  return correlation(a, b, params_of(call), call.output_views[0], context);
}

void infer_backward(Arguments& call) {
  const auto& [grad_output, a, b] = call.inputs<3>();
  auto& [grad_a, grad_b] = call.outputs<2>();
  grad_a = result_like(a);
  grad_b = result_like(b);
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad_output, a, b] = call.inputs<3>();
  const auto& [grad_a, grad_b] = call.outputs<2>();
  return correlation_backward(a, b, params_of(call), grad_output, grad_a, grad_b, context);
}

}  // namespace

Family describe_correlation() {
  const std::vector attributes{integer("max_displacement", 4, 0, kMaxParameter),
                               integer("kernel_size", 1, 1, kMaxParameter), integer("stride1", 1, 1, kMaxParameter),
                               integer("stride2", 1, 1, kMaxParameter), integer("padding", kDerived, 0, kMaxParameter)};
  return {Operator::correlation,
          "correlation",
          {{"correlation", {floats("a"), floats("b")}, attributes, {floats("output")}, infer_forward, run_forward},
           {"correlation_backward",
            {floats("grad_output"), floats("a"), floats("b")},
            attributes,
            {optional(floats("grad_a")), optional(floats("grad_b"))},
            infer_backward,
            run_backward}}};
}

}  // namespace fatops::detail
