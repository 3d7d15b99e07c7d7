#include <gtest/gtest.h>

#include "bias_act/plan.h"
#include "cards.h"

namespace fatops::detail::activation {
namespace {

BackwardPlan plan_of(int64_t outer, int64_t channels, int64_t inner) {
  Problem problem{};
  problem.count = outer * channels * inner;
  problem.channels = channels;
  problem.inner = inner;
  problem.dtype = DType::f16;
  return plan_backward(problem, cards::h100());
}

TEST(BiasActPlan, StretchesCoverARunThatStartsInsideAPack) {
  const BackwardPlan aligned = plan_of(4, 128, 4096), ragged = plan_of(4, 128, 4095);
  ASSERT_TRUE(aligned.by_runs && ragged.by_runs);
  EXPECT_EQ(aligned.inner * aligned.step, 4096);
  EXPECT_GE(ragged.inner * ragged.step, 4095 + 7);
}

TEST(BiasActPlan, AColumnAlwaysMeetsTheSameChannels) {
  for (const int64_t channels : {3, 128, 323}) {
    const BackwardPlan plan = plan_of(1 << 18, channels, 1);
    EXPECT_FALSE(plan.by_runs);
    EXPECT_EQ(plan.step % 8, 0);
    EXPECT_EQ(plan.step, plan.outer * channels);
  }
}

}  // namespace
}  // namespace fatops::detail::activation
