#include "cards.h"
#include "choice.h"
#include "deform_conv/plan.h"

namespace fatops::detail::deformable {
namespace {

// Plans read no memory, so any address says that an operand is present.
int32_t present = 0;

bool installed() { return true; }
bool missing() { return false; }

// A padded 3 x 3 layer on one square image, whose input needs a gradient.
Problem layer(DType dtype, int side, int channels, int out_channels, int offset_groups = 1) {
  Problem problem{};
  problem.dtype = dtype;
  problem.shape = {1, channels, side, side, out_channels, side, side, 3, 9, 1, offset_groups, channels / offset_groups,
                   {}};
  problem.grad.input.elements.data = &present;
  return problem;
}

ForwardPlan forward_on(const Gpu& gpu, const Problem& problem, bool (*has_cublas)() = installed) {
  Refusals refusals;
  return plan_forward(problem, false, gpu, has_cublas, refusals);
}

BackwardPlan backward_of(const Problem& problem, bool deterministic = false) {
  Refusals refusals;
  return plan_backward(problem, deterministic, false, cards::h100(), installed, refusals);
}

TEST(DeformConvPlan, TheImageChoosesTheForwardKernel) {
  const Problem half = layer(DType::f16, 128, 256, 256);
  EXPECT_STREQ(forward_on(cards::h100(), half).name, "implicit GEMM, wgmma");
  EXPECT_STREQ(forward_on(cards::a100(), half).name, "implicit GEMM, mma");
  EXPECT_STREQ(forward_on(cards::v100(), half).name, "columns, cuBLAS");
  EXPECT_STREQ(forward_on(cards::v100(), half, missing).name, "implicit GEMM, wmma");
  EXPECT_STREQ(forward_on(cards::gtx980(), half, missing).name, "implicit GEMM, scalar");
  EXPECT_STREQ(forward_on(cards::h100(), layer(DType::f16, 128, 3, 32)).name, "direct");
}

TEST(DeformConvPlan, SamplesStayInRegistersForWholeLinesAndWideOrFewTiles) {
  const auto mainloop = [](const Problem& problem) { return forward_on(cards::h100(), problem).mainloop; };
  EXPECT_EQ(mainloop(layer(DType::f16, 256, 256, 256)), ForwardMainloop::in_registers);
  EXPECT_EQ(mainloop(layer(DType::f16, 128, 64, 64)), ForwardMainloop::in_registers);
  EXPECT_EQ(mainloop(layer(DType::f16, 256, 64, 64)), ForwardMainloop::specialised);
  EXPECT_EQ(mainloop(layer(DType::f16, 256, 256, 256, 2)), ForwardMainloop::specialised);
  EXPECT_EQ(mainloop(layer(DType::f16, 256, 96, 256)), ForwardMainloop::specialised);
  EXPECT_EQ(mainloop(layer(DType::f32, 256, 256, 256)), ForwardMainloop::lockstep);
}

TEST(DeformConvPlan, OnlyTheTilesThatDoNotFillAWaveAreSplit) {
  const ForwardPlan plan = forward_on(cards::h100(), layer(DType::f16, 132, 256, 256));
  EXPECT_EQ(plan.tiles, 137);
  EXPECT_EQ(plan.split_tiles, 5);
  EXPECT_GT(plan.slices, 1);
}

TEST(DeformConvPlan, ATableThatDoesNotFitIsStreamed) {
  Problem problem = layer(DType::f16, 128, 128, 128);
  problem.shape.kernel_width = 4;
  problem.shape.taps = 16;
  EXPECT_FALSE(forward_on(cards::a100(), problem).streams);
  EXPECT_TRUE(forward_on(cards::rtx5090(), problem).streams);
  EXPECT_LE(forward_on(cards::rtx5090(), problem).shared_bytes, cards::rtx5090().shared_bytes_per_block);
}

TEST(DeformConvPlan, TheColumnsInMemoryDoNotGrowWithTheImage) {
  const Problem large = layer(DType::f32, 2048, 256, 256);
  const int64_t column_bytes = Chunks(large.shape, large.dtype).column_bytes(large.shape);
  EXPECT_LE(forward_on(cards::v100(), large).round * column_bytes, tuning::kForwardColumnBytes);
  EXPECT_LE(backward_of(large).round * column_bytes, tuning::kBackwardColumnBytes);
}

TEST(DeformConvPlan, AFewGroupsOverManyPixelsAreSlicedForCublas) {
  const auto slices = [](int side, int groups) {
    Problem problem = layer(DType::f16, side, 64, 64);
    problem.shape.groups = groups;
    problem.shape.segment /= groups;
    return backward_of(problem).slices;
  };
  EXPECT_GT(slices(128, 2), 1);
  EXPECT_EQ(slices(128, 1), 1);
  EXPECT_EQ(slices(128, 8), 1);
  EXPECT_EQ(slices(32, 2), 1);
}

TEST(DeformConvPlan, SamplesAreSortedOnlyForLargeProblemsWithWideOffsetGroups) {
  EXPECT_EQ(backward_of(layer(DType::f16, 128, 128, 128)).order, Order::sorted);
  EXPECT_EQ(backward_of(layer(DType::f16, 128, 128, 128, 8)).order, Order::as_given);
  EXPECT_EQ(backward_of(layer(DType::f16, 16, 128, 128)).order, Order::as_given);
  EXPECT_EQ(backward_of(layer(DType::f16, 16, 128, 128), true).order, Order::by_cell);
}

}  // namespace
}  // namespace fatops::detail::deformable
