// Batch normalisation of feature rows [rows, C], fused with what usually follows it:
//
//   output = activation((features - mean) / sqrt(variance + epsilon) * weight + bias + residual)
//
// The arithmetic is fp32, or fp64 for fp64. Values are rounded to the dtype of `features` before and after the residual
// is added, so the results are those of three separate layers. Every result is bit-repeatable.
#pragma once

#include "fatops/bias_act.h"

namespace fatops {

/// Each is [C], of any floating-point dtype.
struct ChannelStatistics {
  View mean;
  View variance;
  View weight = {};  ///< Optional.
  View bias = {};    ///< Optional.
  double epsilon = 1e-5;
};

/// What follows the normalisation.
struct NormEpilogue {
  View residual = {};                          ///< Optional, in the shape and dtype of the features.
  Activation activation = Activation::linear;  ///< `linear`, `relu` or `lrelu`.
  double negative_slope = 0.01;                ///< Of `lrelu`; at least 0.
};

/// Normalises with known statistics, as in inference. `output` has the shape and dtype of `features`.
FATOPS_API Status normalize_rows(const View& features, const ChannelStatistics& statistics, const View& output,
                                 const Context& context);

/// The same with an epilogue.
FATOPS_API Status normalize_rows_fused(const View& features, const ChannelStatistics& statistics,
                                       const NormEpilogue& epilogue, const View& output, const Context& context);

/// A layer whose gradients may be wanted. Every array is optional, and [C] of any floating-point dtype unless it says
/// otherwise.
struct BatchNormLayer {
  View weight = {};
  View bias = {};
  View running_mean = {};      ///< Updated in place: it moves towards the batch's mean by `momentum`.
  View running_variance = {};  ///< The same, with the unbiased variance. With no rows, neither moves.
  View batches = {};           ///< One int64, to which 1 is added.
  double momentum = 0.1;
  double epsilon = 1e-5;
  bool frozen = false;  ///< Normalises with the running statistics, which must then be given, and updates nothing.
};

/// Normalises with the statistics of `features` itself, and updates the layer's running ones, unless it is frozen.
///
/// `statistics` receives the mean, the biased variance, the weight and the bias: [4, C] of fp32, or of fp64 for fp64.
/// `output` is optional: `normalize_rows_fused` can make the same bits later from `unpack_statistics`.
FATOPS_API Status batch_norm_rows(const View& features, const BatchNormLayer& layer, const NormEpilogue& epilogue,
                                  const View& statistics, const View& output, const Context& context);

/// The four rows of an array [4, C].
inline ChannelStatistics unpack_statistics(const View& statistics, double epsilon) {
  const auto row = [&](int64_t index) {
    View view = statistics;
    const auto bytes = static_cast<int64_t>(size_of(view.dtype));
    if (view.data != nullptr) view.data = static_cast<char*>(view.data) + index * view.strides[0] * bytes;
    view.rank = 1;
    view.sizes[0] = view.sizes[1];
    view.strides[0] = view.strides[1];
    return view;
  };
  return {row(0), row(1), row(2), row(3), epsilon};
}

/// What the gradients need from the forward call.
struct BatchNormSaved {
  View features;
  ChannelStatistics statistics;
  bool frozen = false;  ///< Whether the mean and the variance are constants, and not those of `features`.
  Activation activation = Activation::linear;
  double negative_slope = 0.01;
  View output = {};  ///< Needed only if there was both a residual and an activation.
};

/// Where the gradients go, each in the shape of its operand. Absent ones are not computed.
struct BatchNormGradients {
  View features = {};
  View weight = {};
  View bias = {};
  View residual = {};
};

/// Overwrites `gradients`, given `grad_output` in the shape and dtype of the features. The features' gradient may take
/// the place of the features.
FATOPS_API Status batch_norm_rows_backward(const View& grad_output, const BatchNormSaved& saved,
                                           const BatchNormGradients& gradients, const Context& context);

}  // namespace fatops
