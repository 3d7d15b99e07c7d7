#include "cards.h"
#include "choice.h"
#include "modulated_conv2d/plan.h"

namespace fatops::detail::modulated {
namespace {

Problem layer(int64_t channels, DType dtype, bool has_blur) {
  static float anywhere;
  Problem problem{};
  problem.batch = 8;
  problem.channels = channels;
  problem.input_height = problem.input_width = problem.height = problem.width = 256;
  problem.x = {&anywhere, dtype};
  problem.blur = {has_blur ? &anywhere : nullptr};
  return problem;
}

TEST(ModulatedActivationPlan, TheFastKernelsNeedWholeVectors) {
  EXPECT_EQ(choice_of(choose_kernel, layer(128, DType::f16, false)), choice(Kernel::pixels));
  EXPECT_EQ(choice_of(choose_kernel, layer(128, DType::f16, true)), choice(Kernel::blur));
  EXPECT_EQ(choice_of(choose_kernel, layer(12, DType::f32, false)), choice(Kernel::pixels));
  EXPECT_EQ(choice_of(choose_kernel, layer(12, DType::f16, false)),
            choice(Kernel::general, "; not modulated_pixels: it needs channels that fill whole vectors"));
  EXPECT_EQ(choice_of(choose_kernel, layer(128, DType::f64, true)),
            choice(Kernel::general, "; not modulated_blur: it does not take fp64"));
}

TEST(ModulatedActivationPlan, TheBlurCutsImagesToFillTheGpu) {
  EXPECT_EQ(rows_per_segment(256, 10'000'000, cards::h100()), 64);
  EXPECT_EQ(rows_per_segment(256, 128, cards::h100()), 4);
}

}  // namespace
}  // namespace fatops::detail::modulated
