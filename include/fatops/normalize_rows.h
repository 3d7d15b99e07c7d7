// Batch normalisation of feature rows with known statistics, as in inference. It has no gradient.
#pragma once

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops {

/// Each is [C], of any floating-point dtype.
struct ChannelStatistics {
  View mean;
  View variance;
  View weight = {};  ///< Optional.
  View bias = {};    ///< Optional.
  double epsilon = 1e-5;
};

/// Writes (features - mean) / sqrt(variance + epsilon) * weight + bias to `output`, which is [rows, C] in the dtype of
/// `features`. The arithmetic is fp32, or fp64 for fp64.
FATOPS_API Status normalize_rows(const View& features, const ChannelStatistics& statistics, const View& output,
                                 const Context& context);

}  // namespace fatops
