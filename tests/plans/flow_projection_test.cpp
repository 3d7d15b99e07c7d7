#include "cards.h"
#include "choice.h"
#include "flow_projection/plan.h"

namespace fatops::detail::projection {
namespace {

auto choice_for(FrameShape shape, const Gpu& gpu, bool fill_holes = false, bool deterministic = false) {
  Problem problem{};
  problem.shape = shape;
  problem.fill_holes = fill_holes;
  return choice_of(choose_kernel, problem, deterministic, gpu);
}

TEST(FlowProjectionPlan, OneLaunchTakesFramesThatEveryBlockCanRead) {
  const std::string too_large = "; not small_frames: the frames are too large for every block to read one";
  EXPECT_EQ(choice_for({8, 64, 64}, cards::h100()), choice(Kernel::small_frames));
  EXPECT_EQ(choice_for({64, 64, 64}, cards::gtx980()), choice(Kernel::atomics, too_large));
  EXPECT_EQ(choice_for({1, 768, 1344}, cards::h100()), choice(Kernel::atomics, too_large));
}

TEST(FlowProjectionPlan, HolesAndRepeatableSumsNeedTheWorkspace) {
  EXPECT_EQ(choice_for({1, 8, 8}, cards::h100(), true),
            choice(Kernel::atomics, "; not small_frames: it does not fill holes"));
  EXPECT_EQ(choice_for({1, 8, 8}, cards::h100(), false, true), choice(Kernel::sorted));
}

}  // namespace
}  // namespace fatops::detail::projection
