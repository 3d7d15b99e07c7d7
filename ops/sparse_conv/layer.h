// `sparse_conv_fused` and `linear_rows` as one of a network's layers, which overlap on a GPU.
#pragma once

#include "fatops/sparse_conv.h"

namespace fatops::detail::convolution {

// What split-K may need beside its partial sums.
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
  // Of the workspace, for split-K's partial sums. With fewer than it wants, fewer tiles are split.
  int64_t max_partial_bytes = INT64_MAX;
};

// It throws, and `function` is for FATOPS_LOG.
Status run_layer(const char* function, const Layer& layer, const Context& context);

}  // namespace fatops::detail::convolution
