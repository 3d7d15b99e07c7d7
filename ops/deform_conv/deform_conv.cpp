#include "fatops/deform_conv.h"

#include <numeric>

#include "core/checks.h"
#include "deform_conv/limits.h"
#include "deform_conv/problem.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::deformable;

void check_weight(const View& weight, const View& input) {
  Operand("weight", weight).floating().rank(4, "[O, C / groups, kh, kw]").on(input.device);
  const auto& sizes = weight.sizes;
  const int64_t channels = input.sizes[1];
  if (weight.count() == 0) reject("weight must have no empty axis, got shape ", shape_text(weight));
  if (channels == 0 || channels % sizes[1] != 0) {
    reject("weight must have shape [O, C / groups, kh, kw] for the ", channels, " channels of input, got ",
           shape_text(weight));
  }
  if (sizes[0] % (channels / sizes[1]) != 0) {
    reject("weight must have output channels that its ", channels / sizes[1], " groups divide, got shape ",
           shape_text(weight));
  }
  if (sizes[0] > kMaxColumn || sizes[2] > kMaxColumn / channels / sizes[3]) {
    reject("weight must have at most ", kMaxColumn, " output channels, and as many taps over the ", channels,
           " channels of input, got shape ", shape_text(weight));
  }
}

int64_t count_offset_groups(const View& offset, const View& input, int64_t taps) {
  Operand("offset", offset).floating().rank(4, "[N, 2 * G * kh * kw, output height, output width]").on(input.device);
  const int64_t groups = offset.sizes[1] / (2 * taps);
  if (groups == 0 || offset.sizes[1] % (2 * taps) != 0 || input.sizes[1] % groups != 0) {
    reject("offset must have ", 2 * taps, " channels for each offset group, whose number must divide the ",
           input.sizes[1], " channels of input, got shape ", shape_text(offset));
  }
  return groups;
}

// `far_side` is the output, or its gradient.
Shape describe(const DeformConvInputs& inputs, const DeformConvParams& params, const char* far_name,
               const View& far_side) {
  const auto& [input, offset, weight, bias, mask] = inputs;
  Operand("input", input).floating().rank(4, "[N, C, H, W]");
  check_weight(weight, input);
  int64_t out[2];
  for (int axis = 0; axis < 2; ++axis) {
    expect_in_range("stride", params.stride[axis], 1, kMaxParameter);
    expect_in_range("padding", params.padding[axis], 0, kMaxParameter);
    expect_in_range("dilation", params.dilation[axis], 1, kMaxParameter);
    const int64_t size = input.sizes[2 + axis], kernel = weight.sizes[2 + axis];
    const int64_t least = greater<int64_t>(params.dilation[axis] * (kernel - 1) + 1 - 2 * params.padding[axis], 1);
    if (size < least || size > kMaxSide) {
      reject("input must be between ", least, " and ", kMaxSide, " pixels ", axis == 0 ? "high" : "wide",
             " for this weight, padding and dilation, got shape ", shape_text(input));
    }
    out[axis] = params.output_size(axis, size, kernel);
  }
  const int64_t batch = input.sizes[0], channels = input.sizes[1], taps = weight.sizes[2] * weight.sizes[3];
  const int64_t offset_groups = count_offset_groups(offset, input, taps);
  const int64_t area = greater((input.sizes[2] + 1) * (input.sizes[3] + 1), out[0] * out[1]);
  if (greater<int64_t>(batch, 1) > kMaxPixels / area / offset_groups) {
    reject(
        "input and the output must each have fewer than 2^30 pixels over the batch and the offset groups, got shape ",
        shape_text(input), " and ", offset_groups, " offset groups");
  }
  Operand("offset", offset).shape({batch, 2 * offset_groups * taps, out[0], out[1]});
  Operand::optional("mask", mask).floating().shape({batch, offset_groups * taps, out[0], out[1]}).on(input.device);
  Operand::optional("bias", bias).floating().shape({weight.sizes[0]}).on(input.device);
  Operand(far_name, far_side).floating().shape({batch, weight.sizes[0], out[0], out[1]}).on(input.device);
  const auto as_int = [](int64_t size) { return static_cast<int>(size); };
  return {as_int(batch),
          as_int(channels),
          as_int(input.sizes[2]),
          as_int(input.sizes[3]),
          as_int(weight.sizes[0]),
          as_int(out[0]),
          as_int(out[1]),
          as_int(weight.sizes[3]),
          as_int(taps),
          as_int(channels / weight.sizes[1]),
          as_int(offset_groups),
          as_int(std::gcd(weight.sizes[1], channels / offset_groups)),
          params};
}

bool has_even_pixels(const View& view) {
  return view.rank < 4 || view.sizes[2] == 1 || view.sizes[3] == 1 ||
         view.strides[2] == view.sizes[3] * view.strides[3];
}

Planes planes_of(const View& view) {
  if (view.rank < 4) return {any_floats(view), view.strides[0]};
  return {any_floats(view), view.strides[0], view.strides[1], view.strides[view.sizes[3] == 1 ? 2 : 3]};
}

// Both memory formats and slices of the channels need no copy.
Planes input_planes(Call& call, const View& view, DType dtype) {
  return planes_of(view.dtype == dtype && has_even_pixels(view) ? view : call.input(view, dtype));
}

Planes output_planes(Call& call, const View& view, DType dtype) {
  return planes_of(view.dtype == dtype && has_even_pixels(view) ? view : call.output(view, dtype));
}

Operands given_planes(Call& call, const DeformConvInputs& inputs) {
  const auto& [input, offset, weight, bias, mask] = inputs;
  // Samples are located in the accumulator type, and the kernels read nothing wider.
  const auto of_samples = [&, widest = accumulator_dtype(input.dtype)](const View& view) {
    return input_planes(call, view, view.dtype == DType::f64 ? widest : view.dtype);
  };
  return {input_planes(call, input, input.dtype), of_samples(offset),
          input_planes(call, weight, input.device.is_cuda() ? weight.dtype : input.dtype), planes_of(bias),
          of_samples(mask)};
}

}  // namespace

Status deform_conv2d(const DeformConvInputs& inputs, const DeformConvParams& params, const View& output,
                     const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Shape shape = describe(inputs, params, "output", output);
    Operand("output", output).writable();

    Call call(function, Operator::deform_conv, inputs.input, context);
    const DType dtype = inputs.input.dtype;
    const Problem problem{shape, dtype, given_planes(call, inputs), output_planes(call, output, dtype), {}};
    return call.run([&](auto isa) { forward_cpu<isa>(problem, call); }, [&] { forward_cuda(problem, call); });
  });
}

Status deform_conv2d_backward(const DeformConvInputs& inputs, const DeformConvParams& params, const View& grad_output,
                              const DeformConvGradients& gradients, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Shape shape = describe(inputs, params, "grad_output", grad_output);
    const auto& [input, offset, weight, bias, mask] = gradients;
    const Device device = inputs.input.device;
    Operand::optional("grad_input", input).floating().shape_of(inputs.input).on(device).writable();
    Operand::optional("grad_offset", offset).floating().shape_of(inputs.offset).on(device).writable();
    Operand::optional("grad_weight", weight).floating().shape_of(inputs.weight).on(device).writable();
    Operand::optional("grad_bias", bias).floating().shape({shape.out_channels}).on(device).writable();
    if (mask.present() && !inputs.mask.present()) reject("grad_mask must be absent if mask is, got an array");
    Operand::optional("grad_mask", mask).floating().shape_of(inputs.mask).on(device).writable();

    Call call(function, Operator::deform_conv, inputs.input, context);
    const DType dtype = inputs.input.dtype;
    const Problem problem{
        shape,
        dtype,
        given_planes(call, inputs),
        input_planes(call, grad_output, dtype),
        {output_planes(call, input, dtype), output_planes(call, offset, offset.dtype),
         output_planes(call, weight, weight.dtype), planes_of(bias), output_planes(call, mask, mask.dtype)}};
    return call.run([&](auto isa) { backward_cpu<isa>(problem, call); }, [&] { backward_cuda(problem, call); });
  });
}

}  // namespace fatops
