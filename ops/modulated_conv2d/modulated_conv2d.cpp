#include "fatops/modulated_conv2d.h"

#include "core/copy.h"
#include "core/description.h"
#include "core/layout.h"
#include "modulated_conv2d/problem.h"
#include "upfirdn2d/limits.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::modulated;

Reals reals_of(const View& view) { return {any_floats(view).data}; }

void check_scalar(const char* name, const View& view, Device device) {
  Operand::optional(name, view).floating().rank(0, "[]").on(device);
}

// The layout in which the kernel writes a weight: its own, if the taps are evenly spaced.
View weight_form(const View& view) {
  const View own = without_gaps(view);
  const bool is_even = view.sizes[2] == 1 || view.sizes[3] == 1 || own.strides[2] == own.strides[3] * view.sizes[3];
  return is_even ? own : row_major(view);
}

void check_params(const ModulatedActivationParams& params, bool has_blur) {
  if (!(params.gain > 0) || std::isinf(params.gain)) reject("gain must be finite and above 0, got ", params.gain);
  if (!std::isfinite(params.slope)) reject("slope must be finite, got ", params.slope);
  if (!std::isfinite(params.blur_gain)) reject("blur_gain must be finite, got ", params.blur_gain);
  if (!(params.clamp >= 0)) reject("clamp must be at least 0, got ", params.clamp);
  if (!(params.rgb_clamp >= 0)) reject("rgb_clamp must be at least 0, got ", params.rgb_clamp);
  for (const int32_t side : {params.pad_left, params.pad_right, params.pad_top, params.pad_bottom}) {
    expect_in_range("padding", side, -resample::kMaxPadding, resample::kMaxPadding);
    if (side != 0 && !has_blur) reject("padding must be 0 without a blur, got ", side);
  }
}

int blurred_size(const char* name, int64_t size, int64_t padding, bool has_blur) {
  expect_in_range(name, size, 0, resample::kMaxUpsampled);
  if (has_blur && size + padding < kBlurTaps)
    reject(name, " must be at least the blur's ", kBlurTaps, " taps with its padding, got ", size + padding);
  return static_cast<int>(has_blur ? size + padding - kBlurTaps + 1 : size);
}

// The problem without its addresses.
Problem describe(const View& x, const ModulatedActivationOperands& given, const ModulatedActivationParams& params,
                 const View& y, const View& rgb, bool is_backward) {
  Operand("x", x).floating().rank(4, "[N, C, H, W]");
  const bool has_blur = given.blur.present();
  check_params(params, has_blur);
  const int64_t batch = x.sizes[0], channels = x.sizes[1];
  const int height = blurred_size("the height of x", x.sizes[2], params.pad_top + params.pad_bottom, has_blur);
  const int width = blurred_size("the width of x", x.sizes[3], params.pad_left + params.pad_right, has_blur);
  const auto check = [&](const char* name, const View& view, std::initializer_list<int64_t> shape) {
    Operand::optional(name, view).floating().shape(shape).on(x.device);
  };
  check("blur", given.blur, {kBlurTaps, kBlurTaps});
  check("scale", given.scale, {batch, channels});
  if (given.noise.rank == 2) {
    check("noise", given.noise, {height, width});
  } else {
    check("noise", given.noise, {batch, 1, height, width});
  }
  check_scalar("noise_strength", given.noise_strength, x.device);
  check("bias", given.bias, {channels});
  check("next_scale", given.next_scale, {batch, channels});
  Operand::optional(is_backward ? "grad_y" : "y", y)
      .shape({batch, channels, height, width})
      .dtype(x.dtype)
      .on(x.device);
  if (rgb.present()) {
    if (has_blur) reject("blur must be absent where there is an rgb, got shape ", shape_text(given.blur));
    Operand("rgb_weight", given.rgb_weight).floating().shape({kAnySize, channels}).on(x.device);
    const int64_t colours = given.rgb_weight.sizes[0];
    check("rgb_styles", given.rgb_styles, {batch, channels});
    check("rgb_bias", given.rgb_bias, {colours});
    check("rgb_base", given.rgb_base, {batch, colours, height, width});
    check(is_backward ? "grad_rgb" : "rgb", rgb, {batch, colours, height, width});
  }
  Problem problem{};
  problem.batch = batch;
  problem.channels = channels;
  problem.colours = rgb.present() ? rgb.sizes[1] : 0;
  problem.input_height = static_cast<int>(x.sizes[2]);
  problem.input_width = static_cast<int>(x.sizes[3]);
  problem.height = height;
  problem.width = width;
  problem.params = params;
  problem.noise_stride = given.noise.rank == 4 ? problem.pixels() : 0;
  const bool only_scales = !is_backward && !has_blur && !given.noise.present() && !given.bias.present() &&
                           !rgb.present() && !given.next_scale.present() && params.slope == 1 && params.gain == 1 &&
                           std::isinf(params.clamp);
  problem.x_is_planar = only_scales && x.device.is_cuda() && x.dtype != DType::f64 && y.count() > 0 &&
                        !same_strides(x, with_channels_last(x, true));
  return problem;
}

void read_inputs(const View& x, const ModulatedActivationOperands& operands, bool has_rgb, Problem& problem,
                 Call& call) {
  const auto read = [&](const View& view) { return reals_of(call.input(view, accumulator_dtype(x.dtype))); };
  problem.x = any_floats(problem.x_is_planar ? call.input(x) : call.input_as(x, with_channels_last(x, true)));
  problem.blur = read(operands.blur);
  problem.scale = read(operands.scale);
  problem.noise = read(operands.noise);
  problem.noise_strength = read(operands.noise_strength);
  problem.bias = read(operands.bias);
  problem.next_scale = read(operands.next_scale);
  if (!has_rgb) return;
  problem.rgb_weight = read(operands.rgb_weight);
  problem.rgb_styles = read(operands.rgb_styles);
  problem.rgb_bias = read(operands.rgb_bias);
  problem.rgb_base = read(operands.rgb_base);
}

}  // namespace

Status modulate_weight(const View& weight, const View& styles, const View& input_gain,
                       const ModulateWeightParams& params, const ModulatedWeight& result, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Operand("weight", weight).floating().rank(4, "[O, I, height, width]");
    if (weight.count() == 0) reject("weight must not be empty, got shape ", shape_text(weight));
    const auto [outputs, inputs, height, width] = *reinterpret_cast<const int64_t (*)[4]>(weight.sizes);
    Operand("styles", styles).floating().shape({kAnySize, inputs}).on(weight.device);
    check_scalar("input_gain", input_gain, weight.device);
    if (!(params.epsilon >= 0)) reject("epsilon must be at least 0, got ", params.epsilon);
    const View& shared = result.shared_weight;
    const int64_t batch = styles.sizes[0];
    Operand("shared_weight", shared).floating().shape({kAnySize, kAnySize, height, width}).on(weight.device).writable();
    if (shared.sizes[0] < outputs || shared.sizes[1] < inputs)
      reject("shared_weight must be at least as large as weight, ", shape_text(weight), ", got ", shape_text(shared));
    Operand("input_scale", result.input_scale).floating().shape({batch, inputs}).on(weight.device).writable();
    Operand("output_scale", result.output_scale).floating().shape({batch, outputs}).on(weight.device).writable();

    Call call(function, Operator::modulated_conv2d, weight, context);
    const DType real = accumulator_dtype(shared.dtype);
    const View written = call.output_as(shared, weight_form(shared));
    const WeightProblem problem{batch,
                                outputs,
                                inputs,
                                shared.sizes[0],
                                shared.sizes[1],
                                height * width,
                                params.demodulate,
                                params.flip,
                                params.epsilon,
                                reals_of(call.input(weight, real)),
                                reals_of(call.input(styles, real)),
                                reals_of(call.input(input_gain, real)),
                                reals_of(call.output(result.input_scale, real)),
                                reals_of(call.output(result.output_scale, real)),
                                any_floats(written),
                                written.strides[0],
                                written.strides[1],
                                written.strides[width > 1 ? 3 : 2]};
    return call.run([&](auto isa) { split_weight_cpu<isa>(problem, call); }, [&] { split_weight_cuda(problem, call); });
  });
}

Status modulated_activation(const View& x, const ModulatedActivationOperands& operands,
                            const ModulatedActivationParams& params, const View& y, const View& rgb,
                            const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = describe(x, operands, params, y, rgb, false);
    Operand::optional("y", y).writable();
    Operand::optional("rgb", rgb).writable();
    Call call(function, Operator::modulated_conv2d, x, context);
    read_inputs(x, operands, rgb.present(), problem, call);
    problem.y = any_floats(call.output_as(y, with_channels_last(y, true)));
    problem.rgb = reals_of(call.output(rgb, accumulator_dtype(x.dtype)));
    return call.run([&](auto isa) { activate_cpu<isa>(problem, call); }, [&] { activate_cuda(problem, call); });
  });
}

Status modulated_activation_backward(const View& x, const ModulatedActivationOperands& operands,
                                     const ModulatedActivationParams& params, const View& grad_y, const View& grad_rgb,
                                     const ModulatedActivationGradients& gradients, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    if (operands.blur.present() || operands.rgb_bias.present() || operands.rgb_base.present() ||
        params.rgb_clamp != kNoClamp)
      reject("blur, rgb_bias, rgb_base and rgb_clamp must be absent in the backward pass, got one of them");
    BackwardProblem problem{};
    Problem& forward = problem.forward = describe(x, operands, params, grad_y, grad_rgb, true);
    expect_in_range("the number of colours", forward.colours, 0, kMostColours);
    Operand("grad_x", gradients.x).like(x).writable();
    Operand::optional("grad_noise", gradients.noise)
        .floating()
        .shape({forward.batch, 1, forward.height, forward.width})
        .on(x.device)
        .writable();
    Operand("sums", gradients.sums)
        .floating()
        .shape({forward.batch, problem.rows(), forward.channels})
        .on(x.device)
        .writable();

    Call call(function, Operator::modulated_conv2d, x, context);
    const DType real = accumulator_dtype(x.dtype);
    read_inputs(x, operands, grad_rgb.present(), forward, call);
    forward.y = any_floats(call.input_as(grad_y, with_channels_last(grad_y, true)));
    forward.rgb = reals_of(call.input(grad_rgb, real));
    problem.grad_x = any_floats(call.output_as(gradients.x, with_channels_last(gradients.x, true)));
    problem.grad_noise = reals_of(call.output(gradients.noise, real));
    problem.sums = reals_of(call.output(gradients.sums, real));
    return call.run([&](auto isa) { backward_cpu<isa>(problem, call); }, [&] { backward_cuda(problem, call); });
  });
}

void detail::modulated::copy_shared_channels(View x, View y, const Call& call) {
  x.sizes[1] = y.sizes[1] = lesser(x.sizes[1], y.sizes[1]);
  copy_elements(x, y, call);
}

Status change_layout(const View& x, const View& y, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Operand("x", x).floating().rank(4, "[N, C, H, W]");
    Operand("y", y).shape({x.sizes[0], kAnySize, x.sizes[2], x.sizes[3]}).dtype(x.dtype).on(x.device).writable();
    const bool interleaves = y.sizes[1] == x.sizes[1] ? is_channels_last(y) : y.sizes[1] > x.sizes[1];
    Call call(function, Operator::modulated_conv2d, x, context);
    // One image of a batch need not be aligned, and the kernel does not ask for it.
    const View x_form = with_channels_last(row_major(x), !interleaves),
               y_form = with_channels_last(row_major(y), interleaves);
    const View from = same_strides(x, x_form) ? x_form : call.input_as(x, x_form);
    const View to = same_strides(y, y_form) ? y_form : call.output_as(y, y_form);
    const auto on_cpu = [&](auto) {
      if (!call.start("copy") || to.count() == 0) return;
      if (to.sizes[1] > from.sizes[1]) memset(to.data, 0, to.count() * size_of(to.dtype));
      copy_shared_channels(from, to, call);
    };
    return call.run(on_cpu, [&] { change_layout_cuda(from, to, interleaves, call); });
  });
}

}  // namespace fatops
