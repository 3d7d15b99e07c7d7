#include "cards.h"
#include "choice.h"
#include "deform_attn/plan.h"

namespace fatops::detail::deform_attn {
namespace {

// Eight heads, and four points on each level.
Problem problem_of(int64_t batch, int pixels, int queries, int levels, DType dtype = DType::f32) {
  Problem problem{};
  problem.batch = batch;
  problem.pixels = pixels;
  problem.heads = 8;
  problem.channels = 32;
  problem.queries = queries;
  problem.level_count = levels;
  problem.points = 4 * levels;
  problem.dtype = dtype;
  for (int level = 0; level < levels; ++level) problem.levels[level].points = 4;
  return problem;
}

Problem encoder() { return problem_of(2, 22223, 22223, 4); }
Problem decoder() { return problem_of(2, 22223, 900, 4); }

TEST(DeformAttnPlan, SaysWhyNotTheKernelsForHeadsOf32) {
  Problem problem = problem_of(1, 8400, 300, 3, DType::f16);
  EXPECT_EQ(choice_of(takes_head_dim_32, problem), choice(true));
  problem.heads = 3;
  EXPECT_EQ(choice_of(takes_head_dim_32, problem),
            choice(false, "; not usual_heads: in 16 bits it needs an even number of heads"));
  problem.channels = 16;
  EXPECT_EQ(choice_of(takes_head_dim_32, problem), choice(false, "; not usual_heads: it needs heads of 32 channels"));
}

TEST(DeformAttnPlan, AnEncoderGoesByCellOrDeterministicallyBySort) {
  const std::string owners = "; not by_owner: it needs at most 8192 samples of a head on a level";
  EXPECT_EQ(choice_of(choose_value_gradient, encoder(), false, cards::h100()), choice(ValueGradient::by_cell, owners));
  EXPECT_EQ(choice_of(choose_value_gradient, encoder(), true, cards::h100()),
            choice(ValueGradient::by_sort, owners + "; not by_cell: it is not deterministic"));
}

TEST(DeformAttnPlan, ADecoderGoesByOwnerWhereItsListsFit) {
  EXPECT_EQ(choice_of(choose_value_gradient, decoder(), true, cards::h100()), choice(ValueGradient::by_owner));
  EXPECT_EQ(choice_of(choose_value_gradient, decoder(), false, cards::t4()),
            choice(ValueGradient::by_cell, "; not by_owner: a level's samples do not fit this GPU's shared memory"));
}

TEST(DeformAttnPlan, TheSmallestCallsUseVectorAtomicsWhereThereAreAny) {
  const Problem rt_detr = problem_of(1, 8400, 300, 3);
  EXPECT_EQ(choice_of(choose_value_gradient, rt_detr, false, cards::h100()), choice(ValueGradient::by_query));
  EXPECT_EQ(choice_of(choose_value_gradient, rt_detr, true, cards::h100()), choice(ValueGradient::by_owner));
  EXPECT_EQ(choice_of(choose_value_gradient, rt_detr, false, cards::a100()), choice(ValueGradient::by_owner));
}

TEST(DeformAttnPlan, ACallThatTheHostBoundsIsOneLaunch) {
  const Problem tiny = problem_of(1, 80, 100, 2);
  EXPECT_EQ(choice_of(choose_value_gradient, tiny, false, cards::h100()), choice(ValueGradient::at_once));
  EXPECT_EQ(choice_of(choose_value_gradient, tiny, true, cards::h100()),
            choice(ValueGradient::by_owner, "; not at_once: it is not deterministic"));
}

TEST(DeformAttnPlan, OnlyManyQueriesTakeTheirKernel) {
  Problem problem = encoder();
  EXPECT_EQ(choice_of(takes_many_queries, problem, cards::h100()), choice(true));
  EXPECT_EQ(choice_of(takes_many_queries, decoder(), cards::h100()), choice(false));
  problem.levels[1].points = 3;
  EXPECT_EQ(choice_of(takes_many_queries, problem, cards::h100()),
            choice(false, "; not many_queries: it needs a multiple of 4 points on each level"));
}

TEST(DeformAttnPlan, AWindowNeedsOneDtypeForItsFastKernels) {
  Problem problem = problem_of(64, 49, 49, 1);
  problem.window.rows.kernel_size = 2;
  problem.levels[0] = {7, 7, 0, 4};
  EXPECT_EQ(choice_of(takes_window, problem), choice(true));
  EXPECT_EQ(choice_of(choose_value_gradient, problem, false, cards::h100()), choice(ValueGradient::by_cell));
  problem.dtype = DType::f16;
  EXPECT_EQ(choice_of(takes_window, problem), choice(false, "; not window: it needs operands of one dtype"));
  EXPECT_EQ(choice_of(choose_value_gradient, problem, false, cards::h100()),
            choice(ValueGradient::by_query, "; not by_cell: it needs operands of one dtype"));
}

TEST(DeformAttnPlan, OwnersFillOneWave) { EXPECT_EQ(plan_owners(decoder(), false, cards::h100()).ranges, 132 / 16); }

}  // namespace
}  // namespace fatops::detail::deform_attn
