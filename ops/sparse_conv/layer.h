// Sparse convolution as one of a network's layers, which overlap on a GPU.
#pragma once

#include "fatops/sparse_conv.h"

namespace fatops::detail::convolution {

// What a layer may need beside its partial sums.
constexpr int64_t kSplitKOverheadBytes = 32 << 10;

struct Layer {
  View features;
  View weight;  // [C_in, C_out] if `map` has no forward table.
  KernelMap map;
  Epilogue epilogue;
  SparseConvSchedule schedule;
  View output;
  // The caller vouches that the stream's last kernel writes only features and lets no other start before those ahead of
  // it have ended, and that the bias is aligned and contiguous. This layer may then read its table, schedule and bias
  // while that kernel ends.
  bool follows_layer = false;
  // Of the workspace, for stream-K's partial sums. With fewer than it wants, no tile is split.
  int64_t max_partial_bytes = INT64_MAX;
};

// It throws, and `function` is for FATOPS_LOG.
Status run_layer(const char* function, const Layer& layer, const Context& context);

// `sparse_conv_backward`, with an optional `addend` to the features' gradient, such as that of a residual connection.
Status run_layer_backward(const View& features, const View& weight, const KernelMap& map, const View& grad_output,
                          const View& addend, const SparseConvGradients& gradients, const Context& context);

}  // namespace fatops::detail::convolution
