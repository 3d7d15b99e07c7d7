#include "fatops/upfirdn2d.h"

#include "core/checks.h"
#include "upfirdn2d/describe.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::resample;

// `near_side` is the forward pass's input, or its gradient; `far_side` its output, or that one's gradient.
Problem describe_sides(const View& near_side, const View& filter, const Upfirdn2dParams& params, const char* far_name,
                       const View& far_side) {
  const Problem problem = describe(near_side, "filter", filter, params);
  Operand(far_name, far_side)
      .shape({problem.batch, problem.channels, problem.y.out, problem.x.out})
      .dtype(near_side.dtype)
      .on(near_side.device);
  return problem;
}

Status run(const char* function, Problem problem, const View& from, const View& filter, const View& to,
           const Context& context) {
  Call call(function, Operator::upfirdn2d, from, context);
  problem.input = planes_of(from);
  problem.output = planes_of(to);
  problem.filter = any_floats(call.input(filter));
  return call.run([&](auto isa) { resample_cpu<isa>(problem, call); }, [&] { resample_cuda(problem, call); });
}

}  // namespace

Passes detail::resample::plan_passes(const Problem& problem, Call& call) {
  if (!needs_two_passes(problem)) return {1, {problem, {}}};
  Problem rows = problem;
  rows.separable = false;
  Problem columns = rows;
  rows.y = {1, 1, 0, 1, problem.y.in, problem.y.in};
  rows.gain = 1;
  columns.x = {1, 1, 0, 1, problem.x.out, problem.x.out};
  const int64_t sizes[] = {problem.batch, problem.channels, problem.y.in, problem.x.out};
  const DType dtype = accumulator_dtype(problem.dtype);
  View between = dense_view(nullptr, dtype, {}, sizes);
  between.data = call.scratch_bytes(problem.batch * problem.channels * problem.y.in, problem.x.out * size_of(dtype));
  rows.output = columns.input = planes_of(between);
  return {2, {rows, columns}};
}

Status upfirdn2d(const View& x, const View& filter, const Upfirdn2dParams& params, const View& y,
                 const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Operand("x", x).floating().rank(4, "[N, C, H, W]");
    const Problem problem = describe_sides(x, filter, params, "y", y);
    Operand("y", y).writable();
    return run(function, problem, x, filter, y, context);
  });
}

Status upfirdn2d_backward(const View& grad_y, const View& filter, const Upfirdn2dParams& params, const View& grad_x,
                          const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Operand("grad_x", grad_x).floating().rank(4, "[N, C, H, W]").writable();
    const Problem problem = adjoint(describe_sides(grad_x, filter, params, "grad_y", grad_y));
    return run(function, problem, grad_y, filter, grad_x, context);
  });
}

}  // namespace fatops
