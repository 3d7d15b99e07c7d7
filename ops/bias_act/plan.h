// How the GPU's backward pass goes through a problem.
#pragma once

#include "bias_act/problem.h"

namespace fatops::detail::activation {

// The elements of a thread's pack: 16 bytes, or for fp64 the four that fill a byte of `pieces`.
FATOPS_INLINE constexpr int pack_size(int element_bytes) { return greater(16 / element_bytes, 4); }

struct BackwardPlan {
  bool by_runs;  // A warp takes a stretch of one channel's run. Otherwise a thread takes a column.
  int64_t step;  // The elements of a stretch, or between those of a column.
  // The bias gradient's partial sums are [outer, channels, inner].
  int64_t outer;
  int64_t inner;
};

BackwardPlan plan_backward(const Problem& problem, const Gpu& gpu);

}  // namespace fatops::detail::activation
