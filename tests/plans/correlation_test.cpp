#include "cards.h"
#include "choice.h"
#include "correlation/plan.h"

namespace fatops::detail::cost_volume {
namespace {

Problem problem_of(int step, DType dtype, int channels = 64) {
  Problem problem{};
  problem.channels = channels;
  problem.step = step;
  problem.dtype = dtype;
  return problem;
}

TEST(CorrelationPlan, QuadsTakePwcNetAndFlowNetC) {
  EXPECT_EQ(choice_of(choose_kernel, problem_of(1, DType::f16)), choice(Kernel::quads));
  EXPECT_EQ(choice_of(choose_kernel, problem_of(2, DType::f32)), choice(Kernel::quads));
}

TEST(CorrelationPlan, SaysWhyNotQuads) {
  EXPECT_EQ(choice_of(choose_kernel, problem_of(3, DType::f32)),
            choice(Kernel::general, "; not quads: it needs a stride2 of 1 or 2"));
  EXPECT_EQ(choice_of(choose_kernel, problem_of(1, DType::f64)),
            choice(Kernel::general, "; not quads: it does not take fp64"));
}

TEST(CorrelationPlan, SplitsKOnlyToFillTheGpuAndLeavesEachWarpAChannel) {
  const Problem problem = problem_of(1, DType::f32);
  EXPECT_EQ(choose_split_k(problem, 600, cards::gtx980()), 1);
  EXPECT_EQ(choose_split_k(problem, 600, cards::h100()), 4);
  EXPECT_EQ(choose_split_k(problem, 27, cards::h100()), 8);
  EXPECT_EQ(choose_split_k(problem_of(1, DType::f32, 3), 27, cards::h100()), 2);
}

}  // namespace
}  // namespace fatops::detail::cost_volume
