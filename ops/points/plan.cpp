#include "points/plan.h"

#include "points/tuning.h"

namespace fatops::detail::points {
namespace {

const Variant kResident{"resident"};
const Variant kBucketed{"buckets"};

}  // namespace

Kernel choose_kernel(const Sampling& problem, Refusals& refusals) {
  const bool fits = problem.count <= kMostResidentThreads * kPointsPerThread;
  if (refusals.admits(kResident, fits ? nullptr : "the cloud does not fit a block's registers"))
    return Kernel::resident;
  const bool repays = problem.picks > sweeps_before_buckets(problem) + kSweepsPerSort;
  return refusals.admits(kBucketed, repays ? nullptr : "so few picks do not repay its sort") ? Kernel::buckets
                                                                                             : Kernel::sweeps;
}

int sweeps_before_buckets(const Sampling& problem) {
  // The clouds of a batch have a block each, but share the GPU in a sweep.
  return 1 + problem.count / kPointsPerSweep / greater(problem.batch / 4, 1);
}

}  // namespace fatops::detail::points
