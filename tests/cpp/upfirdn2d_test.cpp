#include "fixture.h"
#include "resampling.h"

namespace fatops::tests {
namespace {

// Random operands with the reference's results.
struct Example {
  Tensor x, filter, grad_y;
  Tensor y, grad_x;

  Example(const Sizes& sizes, const Sizes& taps, const Upfirdn2dParams& params, bool finite = true)
      : x(random_tensor(sizes, 1)), filter(random_tensor(taps, 2)) {
    const PlainResampler plain(sizes, filter, params);
    grad_y = random_tensor(plain.output_sizes(), 3);
    if (!finite) {
      put_non_finite(x, 4);
      put_non_finite(grad_y, 5);
      x[sizes[3] - 1] = grad_y[grad_y.sizes[3]] = INFINITY;  // In memory, each lies next to the other end of a row.
    }
    y = plain.apply(x);
    grad_x = plain.adjoint(grad_y);
  }
};

class Upfirdn2d : public TargetTest {
 protected:
  void expect_matches_reference(const Sizes& sizes, const Sizes& taps, const Upfirdn2dParams& params,
                                bool finite = true) {
    SCOPED_TRACE(testing::PrintToString(sizes) + ", filter " + testing::PrintToString(taps));
    const Example example(sizes, taps, params, finite);
    const Operand filter = input(example.filter, DType::f32);
    const Operand y = output(example.y.sizes), grad_x = output(sizes);
    run(upfirdn2d, input(example.x), filter, params, y);
    run(upfirdn2d_backward, input(example.grad_y), filter, params, grad_x);
    EXPECT_TRUE(is_close(y, example.y));
    EXPECT_TRUE(is_close(grad_x, example.grad_x));
  }

  // The larger planes span several tiles, and their rows are aligned for wide loads.
  void expect_matches_reference(const Sizes& taps, const Upfirdn2dParams& params) {
    for (const Sizes& sizes : {Sizes{2, 3, 13, 17}, Sizes{1, 2, 37, 144}})
      expect_matches_reference(sizes, taps, params);
  }
};

TEST_P(Upfirdn2d, Blurs) {
  expect_matches_reference({4, 4}, {{1, 1, 1, 1}, {1, 1, 1, 1}, false, 4});
  expect_matches_reference({4, 4}, {{1, 1, 2, 2}, {1, 1, 2, 2}, true, 1});
}

TEST_P(Upfirdn2d, BlursPlanesOfSeveralBandsWithAnyPadding) {
  for_each_variant({"bands"}, [&] {
    expect_matches_reference({1, 2, 53, 129}, {4, 4}, {{1, 1, 2, 2}, {1, 1, 2, 2}});
    expect_matches_reference({1, 2, 9, 141}, {4}, {{1, 1, -6, 5}, {1, 1, 30, 27}});
    expect_matches_reference({1, 1, 70, 133}, {4, 4}, {{1, 1, 9, -8}, {1, 1, -31, 2}});
    expect_matches_reference({1, 1, 9, 200}, {4, 4}, {{1, 1, 2, 2}, {1, 1, 1 << 24, 2 - (1 << 24)}});
    expect_matches_reference({1, 1, 9, 255}, {4, 4}, {{1, 1, 1, 1}, {1, 1, (1 << 23) - 1, 4 - (1 << 23)}});
  });
}

TEST_P(Upfirdn2d, Upsamples) { expect_matches_reference({4, 4}, {{2, 1, 2, 1}, {2, 1, 2, 1}, false, 4}); }

TEST_P(Upfirdn2d, Downsamples) { expect_matches_reference({4, 4}, {{1, 2, 1, 1}, {1, 2, 1, 1}, false, 1}); }

TEST_P(Upfirdn2d, TakesAOneDimensionalFilterAsItsOuterProduct) {
  expect_matches_reference({4}, {{1, 1, 2, 1}, {1, 1, 2, 1}, false, 1});
  expect_matches_reference({12}, {{2, 1, 6, 5}, {2, 1, 6, 5}, true, 4});
  expect_matches_reference({12}, {{1, 2, 5, 5}, {1, 2, 5, 5}, false, 1});
}

TEST_P(Upfirdn2d, TakesLongAndUnusualFilters) {
  expect_matches_reference({21}, {{1, 1, 10, 10}, {1, 1, 10, 10}, false, 1});
  expect_matches_reference({7}, {{3, 2, 6, 5}, {4, 3, 5, 9}, true, 1});
  expect_matches_reference({5, 3}, {{1, 1, 2, 0}, {2, 1, -1, 4}, false, 2});
}

TEST_P(Upfirdn2d, BlursWithLongSeparableFilters) {
  expect_matches_reference({1, 1, 9, 150}, {61}, {{1, 1, 30, 30}, {1, 1, 30, 30}, false, 1});
  expect_matches_reference({1, 2, 140, 9}, {32}, {{1, 1, 31, 9}, {1, 1, -3, 25}, true, 2});
  expect_matches_reference({1, 1, 10, 135}, {83}, {{1, 1, 40, 41}, {1, 1, 2, 80}, false, 1});
  expect_matches_reference({2, 1, 35, 40}, {5}, {{1, 1, -2, 3}, {1, 1, 2, 2}, false, 1});
}

TEST_P(Upfirdn2d, NanAndInfinityReachOnlyWhatDependsOnThem) {
  for_each_variant({"strips,long_filter", "strips,long_filter,tiles"}, [&] {
    for (const Resampling& axis : {Resampling{1, 1, 2, 2}, Resampling{2, 1, 2, 1}, Resampling{1, 2, 5, 6}}) {
      for (const Sizes& taps : {Sizes{4, 4}, Sizes{12}, Sizes{3, 5}})
        expect_matches_reference({1, 2, 19, 37}, taps, {axis, axis}, false);
    }
  });
}

TEST_P(Upfirdn2d, TreatsTheAxesApartAndCrops) {
  expect_matches_reference({3, 5}, {{3, 2, -2, 4}, {1, 3, 5, -1}, false, 0.5});
}

TEST_P(Upfirdn2d, WithNoFilterOnlyInsertsZeros) {
  const Operand y = output({1, 1, 1, 5});
  run(upfirdn2d, input({{1, 1, 1, 2}, {3, 5}}), View{}, Upfirdn2dParams{{2, 1, 1, 0}, {}}, y);
  EXPECT_TRUE(is_close(y, {{1, 1, 1, 5}, {0, 3, 0, 5, 0}}));
}

TEST_P(Upfirdn2d, TakesStridedViews) {
  const Upfirdn2dParams params{{2, 1, 2, 1}, {2, 1, 2, 1}};
  const Example example({2, 3, 6, 7}, {4, 3}, params);
  const Operand x = input(reversed_axes(example.x)), filter = input(reversed_axes(example.filter));
  const Operand y = output(reversed_axes(example.y).sizes);
  run(upfirdn2d, reversed_axes(x), reversed_axes(filter), params, reversed_axes(y));
  EXPECT_TRUE(is_close(y, reversed_axes(example.y)));
}

TEST_P(Upfirdn2d, TakesChannelsLast) {
  Draw draw(0);
  const auto channels_last = [&](const Operand& operand) {
    return Operand(operand.dense(), Layout::channels_last, draw);
  };
  for (const Resampling& axis : {Resampling{1, 1, 1, 2}, Resampling{2, 1, 2, 1}, Resampling{1, 2, 1, 1}}) {
    const Upfirdn2dParams params{axis, axis};
    const Example example({2, 8, 19, 22}, {4, 4}, params);
    const Operand y = channels_last(output(example.y.sizes));
    run(upfirdn2d, channels_last(input(example.x)), input(example.filter, DType::f32), params, y);
    EXPECT_TRUE(is_close(y, example.y));
    EXPECT_TRUE(y.guards_are_intact());
  }
}

TEST_P(Upfirdn2d, MatchesOnRandomProblems) {
  for_each_trial({"strips,long_filter", "strips,long_filter,tiles"}, [&](Draw& draw) {
    const Sizes sizes{draw.between(1, 2), draw.one_of({1, 3, 4, 8}), draw.size(24), draw.size(70)};
    Sizes taps = draw.one_of({Sizes{4, 4}, Sizes{4}, Sizes{12}});
    Resampling x = draw.one_of<Resampling>({{1, 1}, {2, 1}, {1, 2}}), y = x;
    if (draw.one_in(3)) {
      taps = draw.one_of({Sizes{draw.size(20)}, Sizes{draw.size(7), draw.size(7)}});
      x = {draw.between(1, 4), draw.between(1, 4)};
      y = {draw.between(1, 4), draw.between(1, 4)};
      if (draw.one_in(3)) x = y = {1, 1};
    }
    expect_matches_reference(
        sizes, taps,
        {with_random_padding(x, sizes[3], taps.back(), draw), with_random_padding(y, sizes[2], taps.front(), draw),
         draw.one_in(2), draw.one_of({1.0, 4.0})});
  });
}

TEST_P(Upfirdn2d, NamesTheWrongArgument) {
  const Operand x = output({1, 1, 4, 4}), y = output({1, 1, 4, 4});
  EXPECT_TRUE(is_rejected(upfirdn2d(output({4, 4}), {}, {}, y, {}), "x must have shape [N, C, H, W], got [4, 4]"));
  EXPECT_TRUE(is_rejected(upfirdn2d(x, output({2}), {}, y, {}), "y must have shape [1, 1, 3, 3], got [1, 1, 4, 4]"));
  EXPECT_TRUE(is_rejected(upfirdn2d(x, output({5}), {}, y, {}), "must be at least the filter's 5 taps, got 4"));
  EXPECT_TRUE(is_rejected(upfirdn2d(x, {}, {{0}, {}}, y, {}), "up must be between 1 and"));
  EXPECT_TRUE(is_rejected(upfirdn2d_backward(y, {}, {{2}, {}}, x, {}), "grad_y must have shape [1, 1, 4, 8]"));
}

FATOPS_TEST_EVERY_DTYPE(Upfirdn2d);

}  // namespace
}  // namespace fatops::tests
