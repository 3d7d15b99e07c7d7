#include "core/description.h"

#include "fatops/bias_act.h"

namespace fatops::detail {
namespace {

constexpr const char* kActivations[] = {"linear", "relu", "lrelu",    "tanh", "sigmoid",
                                        "elu",    "selu", "softplus", "swish"};

BiasActParams params_of(const Arguments& call) {
  const auto& [dim, act, alpha, gain, clamp] = call.attributes<5>();
  const auto activation = act.as<Activation>();
  const bool rectifies =
      activation == Activation::relu || activation == Activation::lrelu || activation == Activation::swish;
  return {activation, dim.as(), alpha.as<double>(), gain.value_or(rectifies ? M_SQRT2 : 1), clamp.as<double>()};
}

int64_t channels_of(const View& x, const Attribute& dim) {
  if (x.rank == 0) reject("x must have an axis for b to run along, got shape []");
  expect_in_range("dim", dim.as(), 0, x.rank - 1);
  return x.sizes[dim.as()];
}

void infer_forward(Arguments& call) {
  const auto& [x, b] = call.inputs<2>();
  const auto& [dim] = call.attributes<1>();
  auto& [y, pieces] = call.outputs<2>();
  if (b.present() && (channels_of(x, dim) != b.sizes[0] || b.rank != 1)) {
    reject("b must have shape [", channels_of(x, dim), "], the size of axis ", dim.as(), " of x, got ", shape_text(b));
  }
  y = with_channels_last(result_like(x), is_channels_last(x));
  pieces = result(x, {bias_act_piece_bytes(x.count())}, DType::u8);
}

Status run_forward(Arguments& call, const Context& context) {
  const auto& [x, b] = call.inputs<2>();
  const auto& [y, pieces] = call.outputs<2>();
  return bias_act(x, b, params_of(call), y, pieces, context);
}

void infer_backward(Arguments& call) {
  const auto& [grad] = call.inputs<1>();
  const auto& [dim, act, alpha, gain, clamp, channels_last, bias_dtype] = call.attributes<7>();
  auto& [grad_x, grad_b] = call.outputs<2>();
  grad_x = with_channels_last(result_like(grad), channels_last.as<bool>());
  if (bias_dtype.is_given()) grad_b = result(grad, {channels_of(grad, dim)}, bias_dtype.as<DType>());
}

template <auto Function>
Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad, x, b, pieces] = call.inputs<4>();
  const auto& [grad_x, grad_b] = call.outputs<2>();
  return Function(grad, {x, b, pieces}, params_of(call), grad_x, grad_b, context);
}

}  // namespace

Family describe_bias_act() {
  const std::vector inputs{floats("x"), optional(floats("b"))};
  const std::vector attributes{integer("dim", 1, INT32_MIN, INT32_MAX), choice("act", kActivations), real("alpha", 0.2),
                               real("gain", kDerived), real("clamp", kNoClamp)};
  // `channels_last` is the layout of y, which `pieces` follows. There is a `grad_b` if `bias_dtype` is given.
  const std::vector saved{floats("grad"), optional(floats("x")), optional(floats("b")), optional(indices("pieces"))};
  const std::vector for_gradients = joined(attributes, {boolean("channels_last"), float_dtype("bias_dtype")});
  const std::vector gradients{floats("grad_x"), optional(floats("grad_b"))};
  return {Operator::bias_act,
          "bias_act",
          {{"bias_act", inputs, attributes, {floats("y")}, infer_forward, run_forward},
           {"bias_act_with_pieces", inputs, attributes, {floats("y"), indices("pieces")}, infer_forward, run_forward},
           {"bias_act_backward", saved, for_gradients, gradients, infer_backward, run_backward<bias_act_backward>},
           {"bias_act_second_backward", saved, for_gradients, gradients, infer_backward,
            run_backward<bias_act_second_backward>}}};
}

}  // namespace fatops::detail
