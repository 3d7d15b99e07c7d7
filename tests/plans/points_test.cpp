#include "choice.h"
#include "points/plan.h"

namespace fatops::detail::points {
namespace {

Sampling sampling(int batch, int count, int picks) { return {nullptr, batch, count, picks, nullptr}; }

TEST(SamplingPlan, SmallCloudsStayInRegisters) {
  EXPECT_EQ(choice_of(choose_kernel, sampling(16, 1024, 512)), choice(Kernel::resident));
}

TEST(SamplingPlan, LargeCloudsAreSortedUnlessThePicksAreFew) {
  const std::string too_large = "; not resident: the cloud does not fit a block's registers";
  EXPECT_EQ(choice_of(choose_kernel, sampling(1, 180000, 4096)), choice(Kernel::buckets, too_large));
  EXPECT_EQ(choice_of(choose_kernel, sampling(1, 180000, 20)),
            choice(Kernel::sweeps, too_large + "; not buckets: so few picks do not repay its sort"));
}

TEST(SamplingPlan, ALargeBatchHasFewerSweepsButAlwaysOne) {
  EXPECT_GT(sweeps_before_buckets(sampling(1, 180000, 4096)), sweeps_before_buckets(sampling(32, 180000, 4096)));
  EXPECT_EQ(sweeps_before_buckets(sampling(1000, 5000, 4096)), 1);
}

}  // namespace
}  // namespace fatops::detail::points
