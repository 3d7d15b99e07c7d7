#include "bias_act/plan.h"

#include <numeric>

#include "bias_act/tuning.h"

namespace fatops::detail::activation {

BackwardPlan plan_backward(const Problem& problem, const Gpu& gpu) {
  if (problem.count == 0) return {true, 0, 0, problem.inner};
  const int64_t pack = pack_size(static_cast<int>(size_of(problem.dtype)));
  const int64_t warp_elements = 32 * pack;
  const int64_t period = problem.channels * problem.inner;
  if (problem.inner >= warp_elements) {
    const int64_t stretch = kBackwardLoads<false> * warp_elements;
    // A run that starts inside a pack can reach into one more stretch.
    const int64_t stretches = ceil_div(problem.inner + (problem.inner % pack == 0 ? 0 : pack), stretch);
    return {true, stretch, problem.count / period, stretches};
  }
  const int64_t unit = std::lcm(period, pack);
  const int64_t resident = int64_t{gpu.multiprocessors} * kColumnBlocksPerSm * kColumnThreads * pack;
  const int64_t stride = greater<int64_t>(lesser(resident, problem.count / kBackwardLoads<false>) / unit, 1) * unit;
  return {false, stride, stride / period, problem.inner};
}

}  // namespace fatops::detail::activation
