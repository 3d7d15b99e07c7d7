#include "cards.h"
#include "choice.h"
#include "upfirdn2d/plan.h"

namespace fatops::detail::resample {
namespace {

// On contiguous planes of 256 x 256 results.
Problem problem_of(int taps, bool separable, int up = 1, int down = 1) {
  Problem problem{};
  problem.batch = 2;
  problem.channels = 8;
  problem.x = problem.y = {up, down, taps / 2, taps, 256 * down / up, 256};
  problem.dtype = DType::f32;
  problem.separable = separable;
  const auto planes = [](int64_t side) { return Planes{{}, 8 * side * side, side * side, side, 1}; };
  problem.input = planes(problem.x.in);
  problem.output = planes(problem.x.out);
  return problem;
}

Problem channels_last(Problem problem) {
  for (Planes* planes : {&problem.input, &problem.output})
    *planes = {{}, planes->batch_stride, 1, 8 * planes->row_stride, 8};
  return problem;
}

auto choice_on_h100(const Problem& problem) { return choice_of(choose_kernel, problem, cards::h100()); }

TEST(Upfirdn2dPlan, BandsTakeNarrowBlursWithMisalignedRows) {
  Problem blur = problem_of(4, false);
  blur.x = blur.y = {1, 1, 2, 4, 64, 65};
  blur.input = {{}, 8 * 64 * 64, 64 * 64, 64, 1};
  blur.output = {{}, 8 * 65 * 65, 65 * 65, 65, 1};
  EXPECT_EQ(choice_on_h100(blur), choice(Kernel::bands));
  EXPECT_EQ(choice_of(choose_kernel, blur, cards::v100()), choice(Kernel::strips_4x4));
  EXPECT_EQ(Bands(blur).rows, 66);
  EXPECT_EQ(Bands(blur).threads, 224);
}

TEST(Upfirdn2dPlan, StripsTakeStyleGansFilters) {
  EXPECT_EQ(choice_on_h100(problem_of(4, false)), choice(Kernel::strips_4x4));
  EXPECT_EQ(choice_on_h100(channels_last(problem_of(4, false, 2))), choice(Kernel::strips_4x4_channels_last));
  EXPECT_EQ(choice_on_h100(problem_of(12, true, 1, 2)), choice(Kernel::strips_12_taps));
}

TEST(Upfirdn2dPlan, ALongBlurHasItsOwnKernelWhileATileFits) {
  const std::string strips = "; not strips: it needs 4 x 4 taps, or 12 separable ones and a factor of 2";
  EXPECT_EQ(choice_on_h100(problem_of(61, true)), choice(Kernel::long_filter, strips));
  EXPECT_EQ(choice_on_h100(problem_of(12, true)), choice(Kernel::long_filter, strips));
  EXPECT_EQ(choice_on_h100(problem_of(61, false)), choice(Kernel::by_passes, strips));
  EXPECT_EQ(choice_on_h100(problem_of(241, true)),
            choice(Kernel::by_passes, strips + "; not long_filter: it needs at most 240 taps"));
}

TEST(Upfirdn2dPlan, StripsAreAsLongAsStillFillsTheGpu) {
  Problem blur = problem_of(4, false);
  EXPECT_EQ(steps_per_strip(blur, 256, 100, 4, cards::h100()), 8);
  EXPECT_EQ(steps_per_strip(blur, 256, 100'000, 4, cards::h100()), 16);
  blur.x.down = 2;
  EXPECT_EQ(steps_per_strip(blur, 256, 100'000, 4, cards::h100()), 32);
  EXPECT_EQ(steps_per_strip(blur, 512, 3072, 2, cards::h100()), 11);
  EXPECT_EQ(steps_per_strip(blur, 512, 100'000, 2, cards::h100()), 32);
}

TEST(Upfirdn2dPlan, SaysWhyNotTiles) {
  EXPECT_EQ(choice_of(takes_tiles, problem_of(5, false)), choice(true));
  EXPECT_EQ(choice_of(takes_tiles, problem_of(61, false)),
            choice(false, "; not tiles: a tile's inputs do not fit shared memory"));
  EXPECT_EQ(choice_of(takes_tiles, channels_last(problem_of(5, false))),
            choice(false, "; not tiles: it needs contiguous rows"));
}

}  // namespace
}  // namespace fatops::detail::resample
