#include "cards.h"
#include "choice.h"
#include "filter_interpolation/plan.h"

namespace fatops::detail::interpolation {
namespace {

auto choice_for(int channels, int size, int side = 768) {
  Problem problem{};
  problem.shape = {1, side, side};
  problem.channels = channels;
  problem.size = size;
  problem.dtype = DType::f32;
  return choice_of(choose_kernel, problem);
}

TEST(FilterInterpolationPlan, WindowsTakeDainsContext) { EXPECT_EQ(choice_for(196, 4), choice(Kernel::windows)); }

TEST(FilterInterpolationPlan, SaysWhyNotWindows) {
  EXPECT_EQ(choice_for(3, 4), choice(Kernel::direct, "; not windows: so few channels do not pay for a window"));
  EXPECT_EQ(choice_for(196, 5), choice(Kernel::direct, "; not windows: it needs a 4 x 4 filter"));
  EXPECT_EQ(choice_for(196, 4, 1 << 14), choice(Kernel::direct, "; not windows: it needs planes under 512 MiB"));
}

TEST(FilterInterpolationPlan, TheGradientsWindowFitsEveryCard) {
  for (const Gpu& gpu : {cards::gtx980(), cards::t4(), cards::h100(), cards::rtx5090()})
    EXPECT_LT(gradient_shared_bytes(gpu), gpu.shared_bytes_per_block);
}

}  // namespace
}  // namespace fatops::detail::interpolation
