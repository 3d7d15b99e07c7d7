// StyleGAN's modulated convolution, as the steps around an ordinary convolution whose weight all images share:
//
//     conv(x[n], weight * styles[n]) * demodulation[n] = conv(x[n] * input_scale[n], shared_weight) * output_scale[n]
//
// The convolution is the caller's. Every result here is bit-repeatable.
#pragma once

#include "fatops/bias_act.h"

namespace fatops {

/// How to split a modulated weight.
struct ModulateWeightParams {
  bool demodulate = true;  ///< Divides by sqrt(epsilon + the sum of (weight * styles[n])^2 over an output channel).
  double epsilon = 1e-8;   ///< At least 0.
  bool flip = false;       ///< Reverses both axes of the kernel.
};

/// The three factors. No element of `input_scale` exceeds 1 in magnitude, and but for `epsilon` none of `output_scale`
/// is below 1. So neither the convolution's input nor its result overflows unless x or the modulated result does.
struct ModulatedWeight {
  View shared_weight;  ///< [at least O, at least I, height, width], of any floating-point dtype. The rest is zeros.
  View input_scale;    ///< [N, I]
  View output_scale;   ///< [N, O]
};

/// Splits `weight` [O, I, height, width] and `styles` [N, I]. `input_gain` is optional: a scalar that multiplies the
/// result after demodulation.
FATOPS_API Status modulate_weight(const View& weight, const View& styles, const View& input_gain,
                                  const ModulateWeightParams& params, const ModulatedWeight& result,
                                  const Context& context);

/// The operands of `modulated_activation`. Each is optional, and has any floating-point dtype.
struct ModulatedActivationOperands {
  View blur;            ///< [4, 4]. It cannot be combined with `rgb`.
  View scale;           ///< [N, C]
  View noise;           ///< [height, width] or [N, 1, height, width], in the size of the result.
  View noise_strength;  ///< A scalar.
  View bias;            ///< [C]
  View next_scale;      ///< [N, C]
  View rgb_weight;      ///< [colours, C]. Required for `rgb`.
  View rgb_styles;      ///< [N, C]
  View rgb_bias;        ///< [colours]
  View rgb_base;        ///< In the shape of `rgb`.
};

/// What to compute. The padding is the blur's; negative padding crops.
struct ModulatedActivationParams {
  int32_t pad_left = 0;
  int32_t pad_right = 0;
  int32_t pad_top = 0;
  int32_t pad_bottom = 0;
  double blur_gain = 1;
  double slope = 1;
  double gain = 1;  ///< Above 0.
  double clamp = kNoClamp;
  double rgb_clamp = kNoClamp;
};

/// All that lies between two convolutions, in one pass over `x` [N, C, H, W]. It is fastest with channels last.
///
///     t   = upfirdn2d(x, blur, padding, blur_gain) * scale + noise * noise_strength + bias
///     v   = clamp(gain * leaky_relu(t, slope))
///     y   = v * next_scale
///     rgb = clamp(the sum over C of v * rgb_styles * rgb_weight + rgb_bias, rgb_clamp) + rgb_base
///
/// `y` has the dtype of `x`, and `rgb` [N, colours, height, width] any floating-point dtype. Each is optional.
FATOPS_API Status modulated_activation(const View& x, const ModulatedActivationOperands& operands,
                                       const ModulatedActivationParams& params, const View& y, const View& rgb,
                                       const Context& context);

/// The results of `modulated_activation_backward`.
struct ModulatedActivationGradients {
  View x;      ///< In the shape and dtype of `x`.
  View noise;  ///< Optional. [N, 1, height, width]: the gradient of noise * noise_strength.
  /// [N, 3 + colours, C]: for each image, the gradients of `scale`, `bias` and `next_scale`, and then of each row of
  /// rgb_weight * rgb_styles.
  View sums;
};

/// The gradients of a call that had no `blur`, `rgb_bias`, `rgb_base` or `rgb_clamp`, and at most 3 colours. `grad_y`
/// and `grad_rgb` are optional.
FATOPS_API Status modulated_activation_backward(const View& x, const ModulatedActivationOperands& operands,
                                                const ModulatedActivationParams& params, const View& grad_y,
                                                const View& grad_rgb, const ModulatedActivationGradients& gradients,
                                                const Context& context);

/// Copies `x` [N, C, H, W] to `y`, which may have fewer channels, or more that become zeros. It runs at the speed of
/// memory if one is contiguous, and the other has its channels last and at least as many of them.
FATOPS_API Status change_layout(const View& x, const View& y, const Context& context);

}  // namespace fatops
