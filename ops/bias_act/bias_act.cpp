#include <cmath>

#include "bias_act/problem.h"
#include "core/checks.h"
#include "core/layout.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::activation;

// `form` is the result without gaps. `per_channel` says whether there is a bias or a bias gradient.
Problem describe(const View& form, const BiasActParams& params, bool per_channel) {
  expect_in_range("activation", static_cast<int>(params.activation), 0, static_cast<int>(Activation::swish));
  if (std::isnan(params.clamp) || params.clamp < 0) reject("clamp must be at least 0, got ", params.clamp);
  Problem problem{};
  problem.count = form.count();
  problem.channels = 1;
  if (per_channel) {
    expect_in_range("the bias axis", params.axis, 0, form.rank - 1);
    problem.channels = form.sizes[params.axis];
  }
  problem.inner = problem.channels > 1 ? form.strides[params.axis] : problem.count;
  problem.dtype = form.dtype;
  problem.activation = params.activation;
  problem.alpha = params.activation == Activation::lrelu ? params.alpha : params.activation == Activation::relu ? 0 : 1;
  problem.gain = params.gain;
  problem.clamp = params.clamp;
  return problem;
}

void check_pieces(const View& pieces, const Problem& problem, Device device) {
  if (pieces.present() && problem.smooth()) {
    reject("pieces must be absent unless the activation is linear, relu or lrelu, got activation ",
           static_cast<int>(problem.activation));
  }
  Operand::optional("pieces", pieces).dtype(DType::u8).shape({bias_act_piece_bytes(problem.count)}).on(device);
}

Status backward(const char* function, int order, const View& grad, const BiasActSaved& saved,
                const BiasActParams& params, const View& grad_x, const View& grad_bias, const Context& context) {
  return guarded(function, [&] {
    Operand("grad_x", grad_x).floating().writable();
    Operand(order == 1 ? "grad_y" : "grad", grad).floating().shape_of(grad_x).on(grad_x.device);
    const View form = without_gaps(grad_x);
    Problem problem = describe(form, params, saved.bias.present() || grad_bias.present());
    Operand::optional("saved.x", saved.x).like(grad_x);
    Operand::optional("saved.bias", saved.bias).floating().shape({problem.channels}).on(grad_x.device);
    Operand::optional("grad_bias", grad_bias).floating().shape({problem.channels}).on(grad_x.device).writable();
    check_pieces(saved.pieces, problem, grad_x.device);
    const bool needs_input = params.activation != Activation::linear || params.clamp != kNoClamp;
    if (needs_input && !saved.x.present() && !saved.pieces.present()) {
      reject("saved must hold x", problem.smooth() ? "" : " or pieces", " for this activation and clamp, got neither");
    }

    Call call(function, Operator::bias_act, grad_x, context);
    problem.order = order;
    problem.grad = call.input_as(grad, form).data;
    if (saved.pieces.present()) {
      problem.pieces = static_cast<uint8_t*>(call.input(saved.pieces).data);
    } else if (needs_input) {
      problem.x = call.input_as(saved.x, form).data;
      problem.bias = any_floats(call.input(saved.bias));
    }
    problem.result = call.output_as(grad_x, form).data;
    problem.grad_bias = any_floats(call.output(grad_bias));
    return call.run([&](auto isa) { backward_cpu<isa>(problem, call); }, [&] { backward_cuda(problem, call); });
  });
}

}  // namespace

Status bias_act(const View& x, const View& bias, const BiasActParams& params, const View& y, const View& pieces,
                const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Operand("x", x).floating();
    Operand("y", y).like(x).writable();
    const View form = without_gaps(y);
    Problem problem = describe(form, params, bias.present());
    Operand::optional("bias", bias).floating().shape({problem.channels}).on(x.device);
    check_pieces(pieces, problem, x.device);
    Operand::optional("pieces", pieces).writable();

    Call call(function, Operator::bias_act, x, context);
    problem.x = call.input_as(x, form).data;
    problem.bias = any_floats(call.input(bias));
    problem.pieces = pieces.present() ? static_cast<uint8_t*>(call.output(pieces).data) : nullptr;
    problem.result = call.output_as(y, form).data;
    return call.run([&](auto isa) { forward_cpu<isa>(problem, call); }, [&] { forward_cuda(problem, call); });
  });
}

Status bias_act_backward(const View& grad_y, const BiasActSaved& saved, const BiasActParams& params, const View& grad_x,
                         const View& grad_bias, const Context& context) {
  return backward(__func__, 1, grad_y, saved, params, grad_x, grad_bias, context);
}

Status bias_act_second_backward(const View& grad, const BiasActSaved& saved, const BiasActParams& params,
                                const View& grad_x, const View& grad_bias, const Context& context) {
  return backward(__func__, 2, grad, saved, params, grad_x, grad_bias, context);
}

}  // namespace fatops
