// StyleGAN3's alias-free activation, on each plane of an [N, C, H, W] array. In terms of upfirdn2d.h:
//
//     t = upfirdn2d(x + bias, up_filter, up, padding, gain = up * up)
//     y = upfirdn2d(clamp(gain * leaky_relu(t, slope)), down_filter, down)
//
// `t` is never stored. Every result is bit-repeatable.
#pragma once

#include "fatops/bias_act.h"
#include "fatops/upfirdn2d.h"

namespace fatops {

/// Each has any floating-point dtype: [height, width], or 1-D for its outer product with itself, or absent for 1.
struct FilteredLreluFilters {
  View up;
  View down;
};

/// What to compute. Padding counts upsampled pixels; negative padding crops.
struct FilteredLreluParams {
  int32_t up = 1;
  int32_t down = 1;
  int32_t pad_left = 0;
  int32_t pad_right = 0;
  int32_t pad_top = 0;
  int32_t pad_bottom = 0;
  bool flip_filter = false;
  double gain = 1.4142135623730951;  ///< Above 0.
  double slope = 0.2;                ///< At least 0.
  double clamp = kNoClamp;           ///< At least 0.

  /// The output's height for an input of `height` and filters of these heights; below 1 if they do not fit.
  constexpr int64_t output_height(int64_t height, int64_t up_taps, int64_t down_taps) const {
    return Resampling{up, down, pad_top, pad_bottom}.output_size(height, up_taps + down_taps - 1);
  }
  /// The same for the width.
  constexpr int64_t output_width(int64_t width, int64_t up_taps, int64_t down_taps) const {
    return Resampling{up, down, pad_left, pad_right}.output_size(width, up_taps + down_taps - 1);
  }
};

/// The size of `pieces` for the output `y`: two bits for each sample of `t` that reaches it. The planes of 16-bit types
/// are rounded up to tiles of 16 x 32 samples.
constexpr int64_t filtered_lrelu_piece_bytes(const View& y, const View& down_filter, int32_t down) {
  const bool filtered = down_filter.rank > 0;
  const int64_t rows = (y.sizes[2] - 1) * down + (filtered ? down_filter.sizes[0] : 1);
  const int64_t columns = (y.sizes[3] - 1) * down + (filtered ? down_filter.sizes[down_filter.rank - 1] : 1);
  const int64_t plane =
      size_of(y.dtype) == 2 ? (rows + 15) / 16 * ((columns + 31) / 32) * 128 : rows * ((columns + 3) / 4);
  return y.sizes[0] * y.sizes[1] * plane;
}

/// Writes `y` [N, C, output height, output width], in `x`'s dtype. `bias` is optional: [C], of any floating-point
/// dtype. `pieces` is optional: uint8 [filtered_lrelu_piece_bytes(...)]. It receives the linear piece of the activation
/// that each sample took, which is all that the derivatives need. It means something only to the same device, dtype,
/// shapes and `params`.
FATOPS_API Status filtered_lrelu(const View& x, const FilteredLreluFilters& filters, const View& bias,
                                 const FilteredLreluParams& params, const View& y, const View& pieces,
                                 const Context& context);

/// A factor for each plane, before the bias and after the last filter: [N, C], of any floating-point dtype.
struct FilteredLreluScales {
  View input;
  View output;  ///< Optional.
};

/// filtered_lrelu(x * scales.input) * scales.output, which is all that lies between two modulated convolutions. It is
/// fastest with channels last. `x` and `y` may have more channels than the scales and `bias`, since convolutions are
/// faster on round numbers. Those of `x` are ignored, and those of `y` become zeros.
FATOPS_API Status filtered_lrelu_scaled(const View& x, const FilteredLreluFilters& filters, const View& bias,
                                        const FilteredLreluScales& scales, const FilteredLreluParams& params,
                                        const View& y, const Context& context);

/// Writes `grad_x`, in the forward input's shape, and in the same pass the optional `grad_bias` [C].
FATOPS_API Status filtered_lrelu_backward(const View& grad_y, const FilteredLreluFilters& filters, const View& pieces,
                                          const FilteredLreluParams& params, const View& grad_x, const View& grad_bias,
                                          const Context& context);

/// Writes the change of `y` for a change of `x` and, optionally, of `bias`. This and `filtered_lrelu_backward` are
/// linear and each other's adjoint, which gives derivatives of every order.
FATOPS_API Status filtered_lrelu_tangent(const View& x_change, const FilteredLreluFilters& filters,
                                         const View& bias_change, const View& pieces, const FilteredLreluParams& params,
                                         const View& y_change, const Context& context);

}  // namespace fatops
