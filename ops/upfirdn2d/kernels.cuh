// The specialised GPU kernels, fastest first. plan.h says which takes a problem.
#pragma once

#include "upfirdn2d/plan.h"

namespace fatops::detail::resample {

// Input rows that the strips leave out, because the aligned chunk round their end would reach outside the array.
struct SkippedRows {
  bool first;  // Of the first plane.
  bool last;   // Of the last plane.
};

// A 4 x 4 blur of narrow fp32 planes.
void run_bands(const Problem& problem, const Call& call);

// The filters and factors that networks use.
SkippedRows run_strips(const Problem& problem, Kernel kernel, const Call& call);

// A long separable filter with factors of 1. `between` has room for [N, C, output width, input height].
void run_long_filter(const Problem& problem, float* between, const Call& call);

// Any filter, as long as a tile's inputs fit shared memory.
void run_tiles(const Problem& problem, const Call& call);

}  // namespace fatops::detail::resample
