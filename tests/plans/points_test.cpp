#include "cards.h"
#include "choice.h"
#include "points/plan.h"

namespace fatops::detail::points {
namespace {

// The blocks of a team and their threads, with the reasons.
auto plan_of(int batch, int count, const Gpu& gpu) {
  const auto [plan, refused] = choice_of(plan_sampling, Sampling{nullptr, batch, count, 100, nullptr}, gpu);
  return choice(std::pair{plan.team_blocks, plan.threads}, refused);
}

TEST(SamplingPlan, ASmallCloudHasOneBlock) {
  EXPECT_EQ(plan_of(16, 1024, cards::h100()), choice(std::pair{1, 128}, "; not teams: the cloud is small"));
}

TEST(SamplingPlan, TeamsShareTheMultiprocessors) {
  EXPECT_EQ(plan_of(1, 180000, cards::h100()), choice(std::pair{128, 128}));
  EXPECT_EQ(plan_of(1, 20000, cards::h100()), choice(std::pair{32, 128}));
  EXPECT_EQ(plan_of(8, 40000, cards::h100()), choice(std::pair{16, 224}));
  EXPECT_EQ(plan_of(1, 180000, cards::gtx980()), choice(std::pair{16, 512}));
  EXPECT_EQ(plan_of(9, 180000, cards::gtx980()),
            choice(std::pair{1, 512}, "; not teams: it needs two multiprocessors for each cloud"));
}

}  // namespace
}  // namespace fatops::detail::points
