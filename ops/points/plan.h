// How the GPU's blocks divide the clouds to sample.
#pragma once

#include "points/problem.h"

namespace fatops::detail::points {

struct SamplingPlan {
  int team_blocks;  // For each cloud.
  int threads;
};

SamplingPlan plan_sampling(const Sampling& problem, const Gpu& gpu, Refusals& refusals);

}  // namespace fatops::detail::points
