#include "points/plan.h"

#include <algorithm>

#include "points/tuning.h"

namespace fatops::detail::points {
namespace {

const Variant kTeams{"teams"};

const char* obstacle_to_teams(const Sampling& problem, int blocks) {
  if (problem.count <= kMostPointsAlone) return "the cloud is small";
  return blocks < 2 ? "it needs two multiprocessors for each cloud" : nullptr;
}

}  // namespace

SamplingPlan plan_sampling(const Sampling& problem, const Gpu& gpu, Refusals& refusals) {
  const bool is_modest = problem.count <= kSmallTeamBlocks * kLeastSamplingThreads * kPointsPerThread;
  const int most =
      lesser(gpu.multiprocessors / greater(problem.batch, 1), is_modest ? kSmallTeamBlocks : kMostTeamBlocks);
  const int blocks = refusals.admits(kTeams, obstacle_to_teams(problem, most)) ? most : 1;
  const int threads = round_up(ceil_div(problem.count, blocks * kPointsPerThread), 32);
  return {blocks, std::clamp(threads, kLeastSamplingThreads, kMostSamplingThreads)};
}

}  // namespace fatops::detail::points
