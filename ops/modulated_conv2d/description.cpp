#include "core/description.h"

#include "core/layout.h"
#include "fatops/modulated_conv2d.h"
#include "modulated_conv2d/problem.h"
#include "upfirdn2d/limits.h"

namespace fatops::detail {
namespace {

constexpr int64_t kMostChannels = 1 << 24;

// If it is `transposed`, the shared weight is [I, O, height, width], as a transposed convolution takes it.
void infer_weight(Arguments& call) {
  const auto& [weight, styles] = call.inputs<2>();
  const auto& [dtype, padded_channels, transposed] = call.attributes<3>();
  auto& [shared_weight, input_scale, output_scale] = call.outputs<3>();
  Operand("weight", weight).rank(4, "[O, I, height, width]");
  Operand("styles", styles).rank(2, "[N, I]");
  const auto padded = [&, &counts = padded_channels](int axis) {
    return greater(weight.sizes[axis], counts.as<int64_t>(axis));
  };
  const int first = transposed.as<bool>() ? 1 : 0;
  const DType own = dtype.value_or(weight.dtype);
  shared_weight = result(weight, {padded(first), padded(1 - first), weight.sizes[2], weight.sizes[3]}, own);
  shared_weight = with_channels_last(shared_weight, true);
  input_scale = result(weight, {styles.sizes[0], weight.sizes[1]}, accumulator_dtype(own));
  output_scale = result(weight, {styles.sizes[0], weight.sizes[0]}, accumulator_dtype(own));
}

Status run_weight(Arguments& call, const Context& context) {
  const auto& [weight, styles, input_gain] = call.inputs<3>();
  const auto& [dtype, padded_channels, transposed, demodulate, epsilon, flip] = call.attributes<6>();
  const auto& [shared_weight, input_scale, output_scale] = call.outputs<3>();
  return modulate_weight(
      weight, styles, input_gain, {demodulate.as<bool>(), epsilon.as<double>(), flip.as<bool>()},
      {transposed.as<bool>() ? swap_axes(shared_weight, 0, 1) : shared_weight, input_scale, output_scale}, context);
}

void infer_activation(Arguments& call) {
  const auto& [x, blur, scale, noise, noise_strength, bias, next_scale, rgb_weight] = call.inputs<8>();
  const auto& [padding] = call.attributes<1>();
  auto& [y, rgb] = call.outputs<2>();
  Operand("x", x).rank(4, "[N, C, H, W]");
  Operand::optional("rgb_weight", rgb_weight).rank(2, "[colours, C]");
  const int64_t shrink = blur.present() ? modulated::kBlurTaps - 1 : 0;
  const int64_t height = greater<int64_t>(resample::bounded(x.sizes[2]) + padding.as(2) + padding.as(3) - shrink, 0);
  const int64_t width = greater<int64_t>(resample::bounded(x.sizes[3]) + padding.as(0) + padding.as(1) - shrink, 0);
  y = with_channels_last(result(x, {x.sizes[0], x.sizes[1], height, width}), true);
  if (rgb_weight.present())
    rgb = result(x, {x.sizes[0], rgb_weight.sizes[0], height, width}, accumulator_dtype(x.dtype));
}

Status run_activation(Arguments& call, const Context& context) {
  const auto& [x, blur, scale, noise, noise_strength, bias, next_scale, rgb_weight, rgb_styles, rgb_bias, rgb_base] =
      call.inputs<11>();
  const auto& [padding, blur_gain, slope, gain, clamp, rgb_clamp] = call.attributes<6>();
  const auto& [y, rgb] = call.outputs<2>();
  return modulated_activation(
      x, {blur, scale, noise, noise_strength, bias, next_scale, rgb_weight, rgb_styles, rgb_bias, rgb_base},
      {padding.as(0), padding.as(1), padding.as(2), padding.as(3), blur_gain.as<double>(), slope.as<double>(),
       gain.as<double>(), clamp.as<double>(), rgb_clamp.as<double>()},
      y, rgb, context);
}

void infer_backward(Arguments& call) {
  const auto& [x, grad_y, grad_rgb] = call.inputs<3>();
  auto& [grad_x, grad_noise, sums] = call.outputs<3>();
  Operand("x", x).rank(4, "[N, C, H, W]");
  Operand::optional("grad_rgb", grad_rgb).rank(4, "[N, colours, H, W]");
  const int64_t colours = grad_rgb.present() ? resample::bounded(grad_rgb.sizes[1]) : 0;
  grad_x = with_channels_last(result_like(x), true);
  grad_noise = result(x, {x.sizes[0], 1, x.sizes[2], x.sizes[3]}, accumulator_dtype(x.dtype));
  sums = result(x, {x.sizes[0], modulated::kFirstColourRow + colours, x.sizes[1]}, accumulator_dtype(x.dtype));
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [x, grad_y, grad_rgb, scale, noise, noise_strength, bias, next_scale, rgb_weight, rgb_styles] =
      call.inputs<10>();
  const auto& [slope, gain, clamp] = call.attributes<3>();
  const auto& [grad_x, grad_noise, sums] = call.outputs<3>();
  return modulated_activation_backward(
      x, {{}, scale, noise, noise_strength, bias, next_scale, rgb_weight, rgb_styles, {}, {}},
      {0, 0, 0, 0, 1, slope.as<double>(), gain.as<double>(), clamp.as<double>()}, grad_y, grad_rgb,
      {grad_x, grad_noise, sums}, context);
}

void infer_layout(Arguments& call) {
  const auto& [x] = call.inputs<1>();
  const auto& [channels, channels_last] = call.attributes<2>();
  Operand("x", x).rank(4, "[N, C, H, W]");
  const View y = result(x, {x.sizes[0], channels.value_or(x.sizes[1]), x.sizes[2], x.sizes[3]});
  call.output_views[0] = with_channels_last(y, channels_last.as<bool>());
}

Status run_layout(Arguments& call, const Context& context) {
  return change_layout(call.input_views[0], call.output_views[0], context);
}

// `x`, and then optional operands.
std::vector<fatops_operand> x_with(std::initializer_list<const char*> names) {
  std::vector inputs{floats("x")};
  for (const char* name : names) inputs.push_back(optional(floats(name)));
  return inputs;
}

}  // namespace

Family describe_modulated_conv2d() {
  return {Operator::modulated_conv2d,
          "modulated_conv2d",
          {{"modulate_weight",
            {floats("weight"), floats("styles"), optional(floats("input_gain"))},
            {float_dtype("dtype"), integers("padded_channels", 2, 0, 0, kMostChannels), boolean("transposed"),
             boolean("demodulate"), real("epsilon", 1e-8), boolean("flip")},
            {floats("shared_weight"), floats("input_scale"), floats("output_scale")},
            infer_weight,
            run_weight},
           {"modulated_activation",
            x_with({"blur", "scale", "noise", "noise_strength", "bias", "next_scale", "rgb_weight", "rgb_styles",
                    "rgb_bias", "rgb_base"}),
            {integers("padding", 4, 0, -resample::kMaxPadding, resample::kMaxPadding), real("blur_gain", 1),
             real("slope", 1), real("gain", 1), real("clamp", kNoClamp), real("rgb_clamp", kNoClamp)},
            {optional(floats("y")), optional(floats("rgb"))},
            infer_activation,
            run_activation},
           {"modulated_activation_backward",
            x_with({"grad_y", "grad_rgb", "scale", "noise", "noise_strength", "bias", "next_scale", "rgb_weight",
                    "rgb_styles"}),
            {real("slope", 1), real("gain", 1), real("clamp", kNoClamp)},
            {floats("grad_x"), optional(floats("grad_noise")), floats("sums")},
            infer_backward,
            run_backward},
           {"change_layout",
            {floats("x")},
            {integer("channels", kDerived, 0, kMostChannels), boolean("channels_last")},
            {floats("y")},
            infer_layout,
            run_layout}}};
}

}  // namespace fatops::detail
