#include "cards.h"
#include "choice.h"
#include "sparse_conv/plan.h"

namespace fatops::detail::convolution {
namespace {

// Plans read no memory, so any address says that an operand is present.
int32_t present = 0;

bool installed() { return true; }
bool missing() { return false; }

Problem dense(DType dtype, int rows, int in_channels, int out_channels) {
  Problem problem{};
  problem.dtype = dtype;
  problem.gather.m = problem.gather.a_rows = rows;
  problem.gather.k = in_channels;
  problem.gather.n = out_channels;
  problem.gather.volume = 1;
  problem.gather.d.data = &present;
  return problem;
}

// Both gradients are wanted.
Problem layer(DType dtype, int rows, int in_channels, int out_channels, int volume = 27) {
  Problem problem = dense(dtype, rows, in_channels, out_channels);
  problem.gather.volume = volume;
  problem.gather.neighbors = problem.gather.order = &present;
  problem.weight = {dtype,   rows,    rows,    volume,  in_channels, out_channels, nullptr,
                    nullptr, nullptr, nullptr, nullptr, rows,        {&present},   {}};
  return problem;
}

Plan plan_on(const Gpu& gpu, const Problem& problem, bool allows_tf32 = false) {
  Refusals refusals;
  return make_plan(problem, allows_tf32, gpu, installed, refusals);
}

TEST(SparseConvPlan, ChoosesTheArithmeticByTheImage) {
  EXPECT_EQ(choice_of(choose_math, DType::bf16, false, cards::a100()), choice(Math::bf16));
  EXPECT_EQ(choice_of(choose_math, DType::f32, false, cards::h100()), choice(Math::split_tf32));
  EXPECT_EQ(choice_of(choose_math, DType::f32, true, cards::rtx5090()), choice(Math::tf32));
  EXPECT_EQ(choice_of(choose_math, DType::f32, false, cards::rtx5090()),
            choice(Math::portable, "; not tensor_cores: in this image fp32 needs allow_tf32"));
  EXPECT_EQ(choice_of(choose_math, DType::f16, true, cards::t4()),
            choice(Math::portable, "; not tensor_cores: it needs an image of sm_80 or later"));
  EXPECT_EQ(choice_of(choose_math, DType::f64, true, cards::h100()),
            choice(Math::portable, "; not tensor_cores: it takes no fp64"));
}

TEST(SparseConvPlan, NamesTheInstructions) {
  const Problem half = layer(DType::f16, 50000, 64, 64);
  EXPECT_STREQ(plan_on(cards::h100(), half).name, "implicit GEMM, wgmma");
  EXPECT_STREQ(plan_on(cards::a100(), half).name, "implicit GEMM, mma");
  EXPECT_STREQ(plan_on(cards::v100(), half).name, "implicit GEMM, wmma");
  EXPECT_STREQ(plan_on(cards::gtx980(), half).name, "implicit GEMM, scalar");
}

TEST(SparseConvPlan, OnlyWgmmaTakesTilesOf256Columns) {
  const Problem half = layer(DType::f16, 300000, 256, 256);
  EXPECT_EQ(plan_on(cards::h100(), half).gather.tile_n, 256);
  EXPECT_EQ(plan_on(cards::h100(), half).weight.tile_n, 256);
  EXPECT_EQ(plan_on(cards::a100(), half).gather.tile_n, 128);
  EXPECT_EQ(plan_on(cards::a100(), half).weight.tile_n, 256);
  EXPECT_EQ(plan_on(cards::h100(), layer(DType::f32, 300000, 256, 256)).gather.tile_n, 128);
}

TEST(SparseConvPlan, OnlyWgmmaOn16BitsTakesTilesOf96Columns) {
  EXPECT_EQ(plan_on(cards::h100(), layer(DType::f16, 300000, 96, 96)).gather.tile_n, 96);
  EXPECT_EQ(plan_on(cards::a100(), layer(DType::f16, 300000, 96, 96)).gather.tile_n, 128);
  EXPECT_EQ(plan_on(cards::h100(), layer(DType::f32, 300000, 96, 96), true).gather.tile_n, 128);
}

TEST(SparseConvPlan, TheScheduleFollowsTheNumberAndLengthOfTheTiles) {
  const auto kind_of = [](const Problem& problem) { return plan_on(cards::h100(), problem).gather.schedule.kind; };
  EXPECT_EQ(plan_on(cards::h100(), layer(DType::f16, 600, 256, 256)).gather.tile_n, 64);
  EXPECT_EQ(kind_of(layer(DType::f16, 600, 256, 256)), Scheduling::stream_k);
  EXPECT_EQ(kind_of(layer(DType::f16, 300000, 256, 256)), Scheduling::queue);
  EXPECT_EQ(kind_of(layer(DType::f16, 40000, 32, 32)), Scheduling::fixed);
  EXPECT_EQ(kind_of(layer(DType::f16, 600, 256, 256, 125)), Scheduling::fixed);
}

TEST(SparseConvPlan, StreamKKeepsItsPartialSumsWithinTheirLimit) {
  Problem problem = layer(DType::f16, 20000, 256, 256);
  const Gpu gpu = cards::h100();
  const int64_t slot_bytes = int64_t{kGatherTileM} * 256 * 4;
  EXPECT_EQ(plan_on(gpu, problem).gather.schedule.workers, gpu.multiprocessors);
  problem.max_partial_bytes = 111 * slot_bytes - 1;
  EXPECT_EQ(plan_on(gpu, problem).gather.schedule.workers, 110);
  problem.max_partial_bytes = 30 * slot_bytes;
  EXPECT_EQ(plan_on(gpu, problem).gather.schedule.kind, Scheduling::fixed);
}

TEST(SparseConvPlan, ShortWideTilesShareAMultiprocessorOnlyIfAllRunAtOnce) {
  const Gpu gpu = cards::h100();
  EXPECT_GT(plan_on(gpu, layer(DType::f16, 28000, 128, 96, 8)).gather.schedule.workers, gpu.multiprocessors);
  EXPECT_EQ(plan_on(gpu, layer(DType::f16, 41000, 128, 96, 8)).gather.schedule.workers, gpu.multiprocessors);
}

TEST(SparseConvPlan, APaddedMapIsTiledForItsExpectedRows) {
  Problem padded = layer(DType::f16, 100000, 256, 256);
  padded.expected_m = 600;
  const GatherPlan plan = plan_on(cards::h100(), padded).gather;
  const GatherPlan exact = plan_on(cards::h100(), layer(DType::f16, 600, 256, 256)).gather;
  EXPECT_EQ(plan.tile_n, exact.tile_n);
  EXPECT_EQ(plan.schedule.workers, exact.schedule.workers);
  EXPECT_GE(plan.tiles_m * kGatherTileM, 100000);
}

TEST(SparseConvPlan, StagesFitEachCardsSharedMemory) {
  for (const Gpu& gpu : {cards::a100(), cards::h100(), cards::rtx5090()}) {
    for (const int channels : {8, 64, 128, 256}) {
      for (const int volume : {1, 27, 125}) {
        const Plan plan = plan_on(gpu, layer(DType::f16, 300000, channels, channels, volume));
        EXPECT_TRUE(plan.gather.is_narrow || plan.gather.stages >= 2);
        EXPECT_LE(plan.gather.shared_bytes, gpu.shared_bytes_per_block);
        EXPECT_LE(plan.weight.shared_bytes, gpu.shared_bytes_per_block);
      }
    }
  }
}

TEST(SparseConvPlan, NarrowOrRaggedWeightsKeepTheirTileInRegisters) {
  const auto kernel = [](const Gpu& gpu, int in_channels) {
    return plan_on(gpu, layer(DType::f16, 50000, in_channels, 64)).weight.kernel;
  };
  EXPECT_EQ(kernel(cards::h100(), 32), WeightKernel::narrow);
  EXPECT_EQ(kernel(cards::h100(), 67), WeightKernel::narrow);
  EXPECT_EQ(kernel(cards::h100(), 64), WeightKernel::wide);
  EXPECT_EQ(kernel(cards::t4(), 64), WeightKernel::portable);
}

TEST(SparseConvPlan, TheWeightsSlicesFillOneWave) {
  const Gpu gpu = cards::h100();
  const auto blocks = [&](int rows, int in_channels, int out_channels) {
    return plan_on(gpu, layer(DType::f16, rows, in_channels, out_channels)).weight.blocks;
  };
  EXPECT_EQ(blocks(300000, 256, 256), gpu.multiprocessors);
  EXPECT_EQ(blocks(300000, 384, 256), 2 * gpu.multiprocessors);
  EXPECT_EQ(blocks(300000, 128, 128), 2 * gpu.multiprocessors);
  EXPECT_LT(blocks(40000, 128, 128), 2 * gpu.multiprocessors);
}

TEST(SparseConvPlan, OnlyVeryLongSumsTakeRounds) {
  const auto plan = [](int rows) { return plan_on(cards::h100(), layer(DType::f16, rows, 256, 256)).weight; };
  EXPECT_EQ(plan(600'000).rounds, 1);
  EXPECT_EQ(plan(5'000'000).rounds, 8);
  EXPECT_EQ(plan(5'000'000).launches, 1);
  EXPECT_EQ(plan(5'000'000).blocks, 8 * plan(600'000).blocks);
}

TEST(SparseConvPlan, TheRoundsOfOneTileWaitForEachOther) {
  const auto plan = [](int rows) { return plan_on(cards::h100(), layer(DType::f16, rows, 128, 128)).weight; };
  EXPECT_EQ(plan(600'000).rounds, 1);
  EXPECT_EQ(plan(3'000'000).rounds, 9);
  EXPECT_EQ(plan(3'000'000).launches, 9);
  EXPECT_EQ(plan(3'000'000).blocks, plan(600'000).blocks);
}

TEST(SparseConvPlan, WithoutWgmmaTheLargestWeightsTakeSeveralWaves) {
  const Gpu gpu = cards::a100();
  EXPECT_EQ(plan_on(gpu, layer(DType::f16, 40000, 256, 256)).weight.blocks, gpu.multiprocessors);
  EXPECT_EQ(plan_on(gpu, layer(DType::f16, 300000, 256, 256)).weight.blocks, 4 * gpu.multiprocessors);
}

TEST(SparseConvPlan, FewColumnsUnderALargeWindowGoPairByPair) {
  const auto is_thin = [](const Gpu& gpu, int columns, int volume) {
    Problem problem = layer(DType::f16, 50000, 32, columns, volume);
    problem.gather.a.alignment = kChunkBytes;
    return plan_on(gpu, problem).is_thin;
  };
  EXPECT_TRUE(is_thin(cards::a100(), 3, 125));
  EXPECT_FALSE(is_thin(cards::a100(), 5, 125));
  EXPECT_FALSE(is_thin(cards::a100(), 3, 27));
  EXPECT_FALSE(is_thin(cards::t4(), 3, 125));
}

TEST(SparseConvPlan, CublasTakesLargeDenseProductsThatHaveNoTensorCores) {
  const auto uses_cublas = [](const Problem& problem, bool (*has_cublas)(), Refusals& refusals) {
    return make_plan(problem, false, cards::h100(), has_cublas, refusals).uses_cublas;
  };
  const std::string no_fp64 = "; not tensor_cores: it takes no fp64";
  EXPECT_EQ(choice_of(uses_cublas, dense(DType::f64, 50000, 128, 128), &installed), choice(true, no_fp64));
  EXPECT_EQ(choice_of(uses_cublas, layer(DType::f64, 50000, 128, 128), &installed), choice(false, no_fp64));
  EXPECT_EQ(choice_of(uses_cublas, dense(DType::f64, 50000, 128, 128), &missing),
            choice(false, no_fp64 + "; not cublas: it is not installed"));
  EXPECT_EQ(choice_of(uses_cublas, dense(DType::f64, 10, 16, 16), &installed),
            choice(false, no_fp64 + "; not cublas: the product is too small"));
  EXPECT_FALSE(choice_of(uses_cublas, dense(DType::f16, 50000, 128, 128), &installed).first);
}

}  // namespace
}  // namespace fatops::detail::convolution
