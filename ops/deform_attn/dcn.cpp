// The front of DCNv3 and DCNv4. It poses them as attention: a head for each group, and a point for each tap.
#include "fatops/dcn.h"

#include <cmath>

#include "core/checks.h"
#include "deform_attn/problem.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::deform_attn;

// Of DCNv4's packed form.
constexpr int64_t kPackedMultiple = 8;

WindowAxis check_axis(const char* name, const DcnAxis& axis, int64_t size) {
  expect_in_range("kernel_size", axis.kernel_size, 1, kMaxKernelSize);
  expect_in_range("stride", axis.stride, 1, kMaxWindowStep);
  expect_in_range("padding", axis.padding, 0, kMaxWindowStep);
  expect_in_range("dilation", axis.dilation, 1, kMaxWindowStep);
  expect_in_range("input's height and width", size, 0, kMaxPixels);
  const int reach = axis.dilation * (axis.kernel_size - 1);
  const auto outputs = static_cast<int>(axis.output_size(size));
  if (outputs == 0) {
    reject("input's padded ", name, " must be at least ", reach + 1, ", got ", size + 2 * int64_t{axis.padding});
  }
  return {outputs, axis.kernel_size, axis.stride, axis.dilation, reach / 2, reach / 2 - axis.padding};
}

Operand per_pixel(const char* name, const View& view, const View& input, const Window& window, int64_t columns) {
  return Operand(name, view)
      .floating()
      .shape({input.sizes[0], window.rows.outputs, window.columns.outputs, columns})
      .on(input.device);
}

void check_samples(const DcnOperands& operands, Problem& problem) {
  Window& window = problem.window;
  const int64_t samples = int64_t{problem.heads} * problem.points;
  expect_in_range("groups times the window's taps", samples, 1, kMaxPointsPerHead);
  if (operands.mask.present()) {
    window.offsets = {static_cast<int>(2 * samples), 2 * problem.points};
    window.weights = {static_cast<int>(samples), problem.points};
    per_pixel("offset", operands.offset, operands.input, window, 2 * samples);
    per_pixel("mask", operands.mask, operands.input, window, samples);
  } else {
    const int64_t columns = round_up(3 * samples, kPackedMultiple);
    window.offsets = window.weights = {static_cast<int>(columns), 3 * problem.points};
    window.padding = static_cast<int>(columns - 3 * samples);
    per_pixel("offset_mask", operands.offset, operands.input, window, columns);
  }
}

Problem check_operands(const DcnOperands& operands, const DcnParams& params) {
  const View& input = operands.input;
  Operand("input", input).floating().rank(4, "[N, H, W, G * D]");
  expect_in_range("input's channels", input.sizes[3], 0, kMaxPixelChannels);
  if (params.groups < 1 || input.sizes[3] % params.groups != 0)
    reject("groups must divide input's ", input.sizes[3], " channels, got ", params.groups);
  if (!std::isfinite(params.offset_scale)) reject("offset_scale must be finite, got ", params.offset_scale);

  Problem problem{};
  Window& window = problem.window;
  window.rows = check_axis("height", params.rows, input.sizes[1]);
  window.columns = check_axis("width", params.columns, input.sizes[2]);
  window.scale = params.offset_scale;
  const int64_t pixels = input.sizes[1] * input.sizes[2];
  const int64_t queries = int64_t{window.rows.outputs} * window.columns.outputs;
  expect_in_range("input's H * W", pixels, 0, kMaxPixels);
  expect_in_range("the output's height times its width", queries, 1, kMaxQueries);
  expect_in_range("the batch size", input.sizes[0], 0, INT32_MAX / queries);

  const int height = params.rows.kernel_size, width = params.columns.kernel_size;
  problem.points = height * width - (params.remove_center ? 1 : 0);
  if (problem.points == 0) reject("remove_center needs a kernel of more than one tap, got 1 x 1");
  window.first_moved_point = params.remove_center ? width / 2 * height + height / 2 : problem.points;
  problem.batch = input.sizes[0];
  problem.pixels = static_cast<int>(pixels);
  problem.heads = params.groups;
  problem.channels = static_cast<int>(input.sizes[3] / params.groups);
  problem.queries = static_cast<int>(queries);
  problem.dtype = input.dtype;
  problem.level_count = 1;
  if (pixels > 0) problem.levels[0] = {static_cast<int>(input.sizes[1]), static_cast<int>(input.sizes[2]), 0, 0};
  problem.levels[0].points = problem.first_points[1] = problem.points;
  check_samples(operands, problem);
  return problem;
}

// The packed form's weights are in the array of its offsets.
AnyFloats weights_in(AnyFloats packed, const Problem& problem) {
  if (packed) packed.data = static_cast<char*>(packed.data) + size_of(packed.dtype) * 2 * problem.points;
  return packed;
}

void bind_operands(const DcnOperands& operands, Call& call, Problem& problem) {
  problem.value = call.input(operands.input).data;
  problem.locations = any_floats(call.input(operands.offset));
  problem.weights =
      operands.mask.present() ? any_floats(call.input(operands.mask)) : weights_in(problem.locations, problem);
}

}  // namespace

Status dcn(const DcnOperands& operands, const DcnParams& params, const View& output, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = check_operands(operands, params);
    per_pixel("output", output, operands.input, problem.window, problem.pixel_pitch()).dtype(problem.dtype).writable();
    if (output.count() == 0) problem.batch = 0;

    Call call(function, Operator::deform_attn, operands.input, context);
    bind_operands(operands, call, problem);
    return run_forward(problem, call.output(output).data, call);
  });
}

Status dcn_backward(const DcnOperands& operands, const DcnParams& params, const View& grad_output,
                    const DcnOperands& gradients, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = check_operands(operands, params);
    per_pixel("grad_output", grad_output, operands.input, problem.window, problem.pixel_pitch());
    check_gradient("gradients.input", gradients.input, operands.input);
    check_gradient("gradients.offset", gradients.offset, operands.offset);
    check_gradient("gradients.mask", gradients.mask, operands.mask);
    if (gradients.input.count() == 0 && gradients.offset.count() == 0 && gradients.mask.count() == 0) problem.batch = 0;

    Call call(function, Operator::deform_attn, operands.input, context);
    bind_operands(operands, call, problem);
    Gradients bound{};
    bound.grad_output = call.input(grad_output, problem.dtype).data;
    bound.value = gradients.input.count() > 0 ? call.output(gradients.input, problem.dtype).data : nullptr;
    bound.locations = any_floats(call.output(gradients.offset));
    bound.weights =
        operands.mask.present() ? any_floats(call.output(gradients.mask)) : weights_in(bound.locations, problem);
    return run_backward(problem, bound, call);
  });
}

}  // namespace fatops
