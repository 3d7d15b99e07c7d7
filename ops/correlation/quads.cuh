// The fast path, for displacements that are one or two pixels apart.
#pragma once

#include "correlation/problem.h"

namespace fatops::detail::cost_volume {

void forward_by_quads(const Problem& problem, const Call& call);
void backward_by_quads(const Problem& problem, const Pooling& pooling, const Call& call);

}  // namespace fatops::detail::cost_volume
