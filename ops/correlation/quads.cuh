// The fast path, for displacements that are one or two pixels apart.
#pragma once

#include "correlation/plan.h"
#include "correlation/problem.h"

namespace fatops::detail::cost_volume {

inline bool suits_quads(const Problem& problem) {
  if (kQuadsVariant.is_skipped()) return false;
  return problem.step == 1 ? problem.dtype != DType::f64 : problem.step == 2 && problem.dtype == DType::f32;
}

void forward_by_quads(const Problem& problem, const Call& call);
void backward_by_quads(const Problem& problem, const Call& call);

}  // namespace fatops::detail::cost_volume
