#include "fatops/flow_projection.h"

#include "core/checks.h"
#include "flow_projection/problem.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::projection;

// With only two channels, a batch reaches the usual limit while it still fits a GPU's memory.
constexpr int64_t kMostPixels = INT32_MAX;

void expect_planes(const Operand& operand, int64_t planes, const View& flow) {
  operand.floating().shape({flow.sizes[0], planes, flow.sizes[2], flow.sizes[3]}).on(flow.device);
}

Problem describe(const FlowProjectionInputs& inputs) {
  Operand("flow", inputs.flow).rank(4, "[N, 2, H, W]").shape({kAnySize, 2, kAnySize, kAnySize});
  Problem problem{};
  problem.shape = frame_shape("flow", inputs.flow, kMostPixels);
  problem.dtype = accumulator_dtype(inputs.flow.dtype);
  expect_planes(Operand::optional("weight", inputs.weight), 1, inputs.flow);
  return problem;
}

DType dtype_for(const View& view, const Problem& problem) { return view.device.is_cuda() ? view.dtype : problem.dtype; }

void stage_inputs(const FlowProjectionInputs& inputs, Call& call, Problem& problem) {
  problem.flow = input_frames(call, inputs.flow, dtype_for(inputs.flow, problem));
  problem.weight = input_frames(call, inputs.weight, dtype_for(inputs.weight, problem));
}

}  // namespace

Status flow_projection(const FlowProjectionInputs& inputs, bool fill_holes, const FlowProjectionResults& results,
                       const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = describe(inputs);
    problem.fill_holes = fill_holes;
    expect_planes(Operand("output", results.output).writable(), 2, inputs.flow);
    expect_planes(Operand::optional("count", results.count).writable(), 1, inputs.flow);

    Call call(function, Operator::flow_projection, inputs.flow, context);
    stage_inputs(inputs, call, problem);
    problem.output = output_frames(call, results.output, dtype_for(results.output, problem));
    problem.count = output_frames(call, results.count, dtype_for(results.count, problem));
    return call.run([&](auto isa) { forward_cpu<isa>(problem, call); }, [&] { forward_cuda(problem, call); });
  });
}

Status flow_projection_backward(const FlowProjectionInputs& inputs, const FlowProjectionResults& results,
                                const View& grad_output, const FlowProjectionGradients& gradients,
                                const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = describe(inputs);
    const bool for_weight = gradients.weight.present();
    if (for_weight) expect_planes(Operand("output", results.output), 2, inputs.flow);
    expect_planes(Operand("count", results.count), 1, inputs.flow);
    expect_planes(Operand("grad_output", grad_output), 2, inputs.flow);
    expect_planes(Operand::optional("grad_flow", gradients.flow).writable(), 2, inputs.flow);
    expect_planes(Operand::optional("grad_weight", gradients.weight).writable(), 1, inputs.flow);

    Call call(function, Operator::flow_projection, inputs.flow, context);
    stage_inputs(inputs, call, problem);
    if (for_weight) problem.output = input_frames(call, results.output, problem.dtype);
    problem.count = input_frames(call, results.count, problem.dtype);
    problem.grad_output = input_frames(call, grad_output, problem.dtype);
    problem.grad_flow = output_frames(call, gradients.flow, dtype_for(gradients.flow, problem));
    problem.grad_weight = output_frames(call, gradients.weight, dtype_for(gradients.weight, problem));
    return call.run([&](auto isa) { backward_cpu<isa>(problem, call); }, [&] { backward_cuda(problem, call); });
  });
}

}  // namespace fatops
