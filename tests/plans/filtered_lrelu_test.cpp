#include "cards.h"
#include "choice.h"
#include "filtered_lrelu/plan.h"
#include "upfirdn2d/describe.h"

namespace fatops::detail::filtered {
namespace {

// StyleGAN3-T's layer 7.
Problem layer(DType dtype) {
  Problem problem{};
  problem.up.batch = 4;
  problem.up.channels = 323;
  problem.up.dtype = dtype;
  problem.up.separable = true;
  problem.down = problem.up;
  problem.up.x = problem.up.y = {4, 1, -6, 24, 150, 562};
  problem.down.x = problem.down.y = {1, 2, 0, 12, 562, 276};
  problem.up.gain = 16 * 1.4;
  problem.slope = 0.2;
  problem.clamp = 256;
  return problem;
}

Problem adjoint_of(Problem problem) {
  const Stage up = resample::adjoint(problem.down);
  problem.down = resample::adjoint(problem.up);
  problem.up = up;
  problem.up.gain = 4 * 1.4;
  return problem;
}

TEST(FilteredLreluPlan, TensorCoresTake16BitsFromSm80) {
  EXPECT_EQ(choice_of(choose_kernel, layer(DType::f16), cards::a100()), choice(Kernel::tensor_cores));
  EXPECT_EQ(choice_of(choose_kernel, layer(DType::f16), cards::t4()),
            choice(Kernel::strips, "; not tensor_cores: it needs an image from sm_80"));
  EXPECT_EQ(choice_of(choose_kernel, layer(DType::f32), cards::h100()),
            choice(Kernel::strips, "; not tensor_cores: it needs fp16 or bf16"));
}

TEST(FilteredLreluPlan, ChannelsLastNeedsWholeVectorsAndNoGradient) {
  Problem problem = layer(DType::f16);
  problem.up.input = problem.down.output = {{}, 1 << 24, 1, 1 << 17, 336};
  const std::string refused = "; not interleaved_tensor_cores: it ";
  EXPECT_EQ(choice_of(choose_kernel, problem, cards::h100()),
            choice(Kernel::tensor_cores, refused + "needs pixels of whole, aligned 16-byte vectors"));
  problem.spare_channels = 13;
  EXPECT_EQ(choice_of(choose_kernel, problem, cards::rtx5090()), choice(Kernel::channels_last));
  problem.mode = Mode::record;
  EXPECT_EQ(choice_of(choose_kernel, problem, cards::h100()),
            choice(Kernel::tensor_cores, refused + "does not serve gradients"));
}

TEST(FilteredLreluPlan, ChannelsLastSegmentsFillWholeWaves) {
  EXPECT_EQ(blocks_per_channels_last_segment(131, 132, cards::h100()), 131);
  EXPECT_EQ(blocks_per_channels_last_segment(131, 88, cards::h100()), 44);
}

TEST(FilteredLreluPlan, AProblemAndItsAdjointShareTheLayoutOfThePieces) {
  for (const int input_width : {150, 151}) {
    for (const int output_width : {276, 277}) {
      Problem problem = layer(DType::bf16);
      problem.up.x.in = input_width;
      problem.down.x.out = output_width;
      EXPECT_EQ(choice_of(choose_kernel, problem, cards::h100()),
                choice_of(choose_kernel, adjoint_of(problem), cards::h100()));
    }
  }
}

TEST(FilteredLreluPlan, TensorCoresLeaveAClampThatWouldHideAnOverflow) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    Problem problem = layer(dtype);
    problem.slope = 0.001;
    EXPECT_EQ(choice_of(choose_kernel, problem, cards::h100()).first,
              dtype == DType::f16 ? Kernel::strips : Kernel::tensor_cores);
  }
}

TEST(FilteredLreluPlan, SaysWhyNeitherFastKernel) {
  Problem problem = layer(DType::f16);
  problem.down.y.taps = 13;
  const std::string reason = ": it needs at most 6 taps for each unit of a factor";
  EXPECT_EQ(choice_of(choose_kernel, problem, cards::h100()),
            choice(Kernel::general, "; not tensor_cores" + reason + "; not strips" + reason));
}

TEST(FilteredLreluPlan, OnlyShortFiltersAreFilledUp) {
  Problem problem = layer(DType::f32);
  EXPECT_FALSE(has_short_filter(problem));
  problem.down.y.taps = 11;
  EXPECT_TRUE(has_short_filter(problem));
}

TEST(FilteredLreluPlan, CutsPlanesOnlyToFillTheGpu) {
  EXPECT_EQ(rows_per_segment(276, 100'000, cards::h100()), 276);
  EXPECT_EQ(rows_per_segment(276, 10, cards::h100()), 36);
  EXPECT_EQ(blocks_per_segment(35, 100'000, cards::h100()), 35);
  EXPECT_EQ(blocks_per_segment(35, 10, cards::h100()), 7);
}

}  // namespace
}  // namespace fatops::detail::filtered
