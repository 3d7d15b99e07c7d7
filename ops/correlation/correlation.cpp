#include "fatops/correlation.h"

#include "core/checks.h"
#include "correlation/limits.h"
#include "correlation/problem.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::cost_volume;

void check_params(const CorrelationParams& params, const View& a) {
  expect_in_range("padding", params.padding, 0, kMaxParameter);
  expect_in_range("kernel_size", params.kernel_size, 1, kMaxParameter);
  expect_in_range("max_displacement", params.max_displacement, 0, kMaxParameter);
  expect_in_range("stride1", params.stride1, 1, kMaxParameter);
  expect_in_range("stride2", params.stride2, 1, kMaxParameter);
  if (params.kernel_size % 2 == 0) reject("kernel_size must be odd, got ", params.kernel_size);
  if (params.output_size(lesser(a.sizes[2], a.sizes[3])) < 1) {
    reject("a must be at least ", params.kernel_size + 2 * (params.max_displacement - params.padding),
           " pixels high and wide for this padding, kernel_size and max_displacement, got shape ", shape_text(a));
  }
}

bool needs_pooling(const CorrelationParams& params) {
  return params.kernel_size != 1 || params.stride1 != 1 || params.padding != params.max_displacement;
}

// `far_side` is the output, or its gradient.
Problem describe(const View& a, const View& b, const CorrelationParams& params, const char* far_name,
                 const View& far_side) {
  Problem problem{};
  problem.shape = frame_shape("a", a);
  Operand("b", b).floating().shape_of(a).on(a.device);
  check_params(params, a);
  Operand(far_name, far_side)
      .floating()
      .shape({a.sizes[0], params.output_channels(), params.output_size(a.sizes[2]), params.output_size(a.sizes[3])})
      .on(a.device);
  problem.channels = static_cast<int>(a.sizes[1]);
  problem.radius = params.max_displacement / params.stride2;
  problem.step = params.stride2;
  problem.scale = 1.0 / greater(problem.channels, 1) / params.kernel_size / params.kernel_size;
  const bool as_given = a.device.is_cuda() && b.dtype == a.dtype && params.stride2 == 1 && !needs_pooling(params);
  problem.dtype = as_given ? a.dtype : accumulator_dtype(a.dtype);
  return problem;
}

// Sets `problem.volume`, to `far_side` itself or to workspace.
Pooling plan_pooling(const CorrelationParams& params, const Frames& far_side, Call& call, Problem& problem) {
  problem.volume = far_side;
  if (!needs_pooling(params)) return {};
  const FrameShape& shape = problem.shape;
  void* volume = call.scratch_bytes(int64_t{problem.planes()} * shape.pixels(), size_of(problem.dtype));
  problem.volume = {{volume, problem.dtype}, int64_t{problem.planes()} * shape.area()};
  return {far_side,
          static_cast<int>(params.output_size(shape.height)),
          static_cast<int>(params.output_size(shape.width)),
          params.kernel_size,
          params.stride1,
          params.max_displacement - params.padding};
}

}  // namespace

Status correlation(const View& a, const View& b, const CorrelationParams& params, const View& output,
                   const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = describe(a, b, params, "output", output);
    Operand("output", output).writable();

    Call call(function, Operator::correlation, a, context);
    problem.a = input_frames(call, a, problem.dtype);
    problem.b = input_frames(call, b, problem.dtype);
    const Pooling pooling = plan_pooling(params, output_frames(call, output, problem.dtype), call, problem);
    return call.run([&](auto isa) { forward_cpu<isa>(problem, pooling, call); },
                    [&] { forward_cuda(problem, pooling, call); });
  });
}

Status correlation_backward(const View& a, const View& b, const CorrelationParams& params, const View& grad_output,
                            const View& grad_a, const View& grad_b, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = describe(a, b, params, "grad_output", grad_output);
    Operand::optional("grad_a", grad_a).floating().shape_of(a).on(a.device).writable();
    Operand::optional("grad_b", grad_b).floating().shape_of(a).on(a.device).writable();

    Call call(function, Operator::correlation, a, context);
    if (grad_b.present()) problem.a = input_frames(call, a, problem.dtype);
    if (grad_a.present()) problem.b = input_frames(call, b, problem.dtype);
    problem.grad_a = output_frames(call, grad_a, problem.dtype);
    problem.grad_b = output_frames(call, grad_b, problem.dtype);
    const Pooling pooling = plan_pooling(params, input_frames(call, grad_output, problem.dtype), call, problem);
    return call.run([&](auto isa) { backward_cpu<isa>(problem, pooling, call); },
                    [&] { backward_cuda(problem, pooling, call); });
  });
}

}  // namespace fatops
