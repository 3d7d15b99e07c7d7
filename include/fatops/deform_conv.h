// Deformable convolution (DCNv1 and, with a mask, DCNv2).
//
// Tap k = i * kw + j of output pixel (y, x) reads the channels of offset group q at
//
//     Y = y * stride[0] - padding[0] + i * dilation[0] + offset[2 * (q * K + k), y, x]
//     X = x * stride[1] - padding[1] + j * dilation[1] + offset[2 * (q * K + k) + 1, y, x]
//
//     output[o, y, x] = bias[o] + sum over c and k of weight[o, c, k] * mask[q * K + k, y, x] * bilinear(input[c], Y,
//     X)
//
// Pixels outside the image are 0. Unless -1 < Y < H and -1 < X < W, the sample and all its gradients are 0.
// The numbers of groups and of offset groups follow from the shapes. Sums are fp32, or fp64 if `input` is.
#pragma once

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops {

/// The geometry, as for an ordinary convolution. Each pair is vertical, then horizontal.
struct DeformConvParams {
  int32_t stride[2] = {1, 1};
  int32_t padding[2] = {0, 0};
  int32_t dilation[2] = {1, 1};

  /// The output's height (axis 0) or width (axis 1) for that of the input and of the kernel; 0 if nothing fits.
  constexpr int64_t output_size(int axis, int64_t size, int64_t kernel) const {
    const int64_t spare = size + 2 * int64_t{padding[axis]} - dilation[axis] * (kernel - 1) - 1;
    return spare < 0 || stride[axis] < 1 ? 0 : spare / stride[axis] + 1;
  }
};

/// The operands, for K = kh * kw taps and G offset groups. Each may have any floating-point dtype.
struct DeformConvInputs {
  View input;   ///< [N, C, H, W]
  View offset;  ///< [N, 2 * G * K, output height, output width], in pixels.
  View weight;  ///< [O, C / groups, kh, kw]. It is rounded to the dtype of `input`.
  View bias;    ///< [O], or absent.
  View mask;    ///< [N, G * K, output height, output width], or absent.
};

/// Each has the shape of its operand. An absent one is not computed.
struct DeformConvGradients {
  View input;
  View offset;
  View weight;
  View bias;
  View mask;
};

/// Writes `output` [N, O, output height, output width]. The result is bit-repeatable.
FATOPS_API Status deform_conv2d(const DeformConvInputs& inputs, const DeformConvParams& params, const View& output,
                                const Context& context);

/// Overwrites the gradients. `inputs.bias` may be left out. On a GPU, the gradient of `input` is bit-repeatable only
/// with `context.deterministic`.
FATOPS_API Status deform_conv2d_backward(const DeformConvInputs& inputs, const DeformConvParams& params,
                                         const View& grad_output, const DeformConvGradients& gradients,
                                         const Context& context);

}  // namespace fatops
