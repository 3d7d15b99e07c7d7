// DCNv3 and DCNv4: each output pixel sums a window of bilinear samples, with offsets and weights for each group.
//
// N images of G groups of D channels. A window has K taps, and tap k = j * kernel height + i is in column j and row i.
// With r = dilation * (kernel - 1) / 2, rounded down, and Y found like X:
//
//     X = x * stride - padding + r + offset_scale * (j * dilation - r + offset[n, y, x, g, k, 0])
//     output[n, y, x, g, :] = sum over k of mask[n, y, x, g, k] * bilinear(input[n, :, :, g, :], Y, X)
//
// This is deformable attention with one level, and it has the same borders, precision and repeatability.
#pragma once

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops {

/// The window along one axis.
struct DcnAxis {
  int32_t kernel_size = 3;
  int32_t stride = 1;
  int32_t padding = 1;
  int32_t dilation = 1;

  /// The output's size for the input's; 0 if the window does not fit.
  constexpr int64_t output_size(int64_t size) const {
    const int64_t spare = size + 2 * int64_t{padding} - int64_t{dilation} * (kernel_size - int64_t{1}) - 1;
    return spare < 0 || stride < 1 ? 0 : spare / stride + 1;
  }
};

/// What to compute.
struct DcnParams {
  DcnAxis rows;
  DcnAxis columns;
  int32_t groups = 1;
  double offset_scale = 1;
  bool remove_center = false;  ///< Leaves out the tap in column `kernel_size / 2` and row `kernel_size / 2`.
};

/// The operands, or where their gradients go. Each is read in its own floating-point dtype.
struct DcnOperands {
  View input;  ///< [N, H, W, G * D].
  /// [N, Ho, Wo, G * K * 2], horizontal first, in pixels. Without `mask` it is DCNv4's packed form [N, Ho, Wo, P]: each
  /// group has 2 K offsets and then K weights, and P is 3 G K rounded up to a multiple of 8.
  View offset;
  View mask;  ///< [N, Ho, Wo, G * K], used as given.
};

/// Writes `output` [N, Ho, Wo, G * D], in `input`'s dtype. Bit-repeatable.
FATOPS_API Status dcn(const DcnOperands& operands, const DcnParams& params, const View& output, const Context& context);

/// Overwrites `gradients`, of which absent ones are not computed. The packed form's padding gets zeros.
/// On a GPU, `gradients.input` is bit-repeatable only with `Context::deterministic`; the others always are.
FATOPS_API Status dcn_backward(const DcnOperands& operands, const DcnParams& params, const View& grad_output,
                               const DcnOperands& gradients, const Context& context);

}  // namespace fatops
