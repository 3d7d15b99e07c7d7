#include <algorithm>

#include "fixture.h"
#include "flows.h"

namespace fatops::tests {
namespace {

// Random operands with the reference's results.
struct Example {
  Tensor image, flow, filter, grad_output;
  Tensor output, grad_image, grad_flow, grad_filter;
  int64_t size, height, width, area;

  // Changes the operands before the reference sees them.
  using Edit = std::function<void(Example&)>;

  Example(const Sizes& sizes, int64_t filter_size, Motion motion, const Edit& edit = {})
      : image(random_tensor(sizes, 1)),
        flow(make_flow(sizes, motion)),
        filter(random_tensor({sizes[0], filter_size * filter_size, sizes[2], sizes[3]}, 2)),
        grad_output(random_tensor(sizes, 3)),
        output(sizes),
        grad_image(sizes),
        grad_flow(flow.sizes),
        grad_filter(filter.sizes),
        size(filter_size),
        height(sizes[2]),
        width(sizes[3]),
        area(height * width) {
    if (edit) edit(*this);
    for (int64_t index = 0; index < sizes[0] * area; ++index) {
      const Move move(flow, index);
      if (move.inside && 2 * std::abs(move.flow_x) < static_cast<double>(width) &&
          2 * std::abs(move.flow_y) < static_cast<double>(height)) {
        for (int64_t tap = 0; tap < size * size; ++tap) add_tap(move, tap);
      } else {
        add_term(move, move.pixel, 1);
      }
    }
  }

  // Returns the derivative by the weight.
  double add_term(const Move& move, int64_t from, double weight) {
    double derivative = 0;
    for (int64_t channel = 0; channel < image.sizes[1]; ++channel) {
      const int64_t plane = (move.item * image.sizes[1] + channel) * area;
      output[plane + move.pixel] += weight * image[plane + from];
      grad_image[plane + from] += weight * grad_output[plane + move.pixel];
      derivative += grad_output[plane + move.pixel] * image[plane + from];
    }
    return derivative;
  }

  void add_tap(const Move& move, int64_t tap) {
    const int64_t down = tap / size + 1 - size / 2, right = tap % size + 1 - size / 2;
    const int64_t row = std::clamp<int64_t>(static_cast<int64_t>(move.y) + down, 0, height - 1);
    const int64_t column = std::clamp<int64_t>(static_cast<int64_t>(move.x) + right, 0, width - 1);
    const double a = move.x - std::floor(move.x), b = move.y - std::floor(move.y);
    const double share_x = right > 0 ? a : 1 - a, share_y = down > 0 ? b : 1 - b;
    const int64_t at = (move.item * size * size + tap) * area + move.pixel;
    const double derivative = add_term(move, row * width + column, share_x * share_y * filter[at]);
    grad_filter[at] = share_x * share_y * derivative;
    grad_flow[2 * move.item * area + move.pixel] += (right > 0 ? share_y : -share_y) * filter[at] * derivative;
    grad_flow[(2 * move.item + 1) * area + move.pixel] += (down > 0 ? share_x : -share_x) * filter[at] * derivative;
  }
};

class FilterInterpolation : public TargetTest {
 protected:
  void expect_matches_reference(const Sizes& sizes, int64_t size, Motion motion, const Example::Edit& edit = {}) {
    SCOPED_TRACE(testing::PrintToString(sizes) + ", size " + std::to_string(size));
    const Example example(sizes, size, motion, edit);
    const Operand image = input(example.image), flow = input(example.flow), filter = input(example.filter);
    const Operand result = output(sizes), grad_image = output(sizes);
    const Operand grad_flow = output(example.flow.sizes), grad_filter = output(example.filter.sizes);
    const FilterInterpolationInputs inputs{image, flow, filter};
    run(filter_interpolation, inputs, result);
    run(filter_interpolation_backward, inputs, input(example.grad_output),
        FilterInterpolationGradients{grad_image, grad_flow, grad_filter});
    EXPECT_TRUE(is_close(result, example.output));
    EXPECT_TRUE(is_close(grad_image, example.grad_image));
    EXPECT_TRUE(is_close(grad_flow, example.grad_flow));
    EXPECT_TRUE(is_close(grad_filter, example.grad_filter));
  }
};

TEST_P(FilterInterpolation, WarpsAFewChannels) { expect_matches_reference({2, 3, 11, 37}, 4, Motion::rough); }

TEST_P(FilterInterpolation, WarpsManyChannelsThroughWindows) {
  expect_matches_reference({2, 13, 35, 67}, 4, Motion::smooth);
  expect_matches_reference({1, 8, 20, 40}, 4, Motion::rough);
}

TEST_P(FilterInterpolation, WarpsAlongFlowsThatFitNoWindow) {
  expect_matches_reference({1, 9, 40, 70}, 4, Motion::scattered);
  expect_matches_reference({1, 9, 40, 70}, 4, Motion::converging);
}

TEST_P(FilterInterpolation, NanAndInfinityReachOnlyWhatDependsOnThem) {
  const auto edit = [](Example& example) {
    put_non_finite(example.image, 1);
    put_non_finite(example.flow, 2);
    example.image[0] = example.grad_output[example.area + 1] = example.filter[5 * example.area + 300] = NAN;
    // Away from the border, where the taps that fall on one pixel may be added up before they are multiplied.
    example.grad_output[10 * example.width + 20] = INFINITY;
    example.filter[8 * example.width + 30] = -INFINITY;
  };
  for_each_variant({"windows"}, [&] {
    for (const int64_t size : {4, 3}) expect_matches_reference({1, 9, 20, 40}, size, Motion::rough, edit);
  });
}

TEST_P(FilterInterpolation, TakesFiltersOfAnySize) {
  for (const int64_t size : {1, 2, 3, 5, 6}) expect_matches_reference({2, 5, 7, 9}, size, Motion::rough);
}

TEST_P(FilterInterpolation, TakesFramesSmallerThanTheFilter) {
  for (const Sizes& sizes : {Sizes{1, 8, 1, 1}, Sizes{9, 8, 2, 3}}) expect_matches_reference(sizes, 4, Motion::rough);
}

TEST_P(FilterInterpolation, TakesStridedViews) {
  const Example example({2, 3, 6, 7}, 4, Motion::rough);
  const Operand image = input(reversed_axes(example.image)), flow = input(reversed_axes(example.flow));
  const Operand filter = input(reversed_axes(example.filter)), result = output(reversed_axes(example.image).sizes);
  run(filter_interpolation, FilterInterpolationInputs{reversed_axes(image), reversed_axes(flow), reversed_axes(filter)},
      reversed_axes(result));
  EXPECT_TRUE(is_close(result, reversed_axes(example.output)));
}

TEST_P(FilterInterpolation, MatchesOnRandomProblems) {
  for_each_trial({"windows"}, [&](Draw& draw) {
    const Sizes sizes{draw.between(1, 2), draw.size(18), draw.size(24), draw.size(70)};
    const int size = draw.one_in(3) ? draw.between(1, 6) : 4;
    expect_matches_reference(sizes, size, any_motion(draw));
  });
}

TEST_P(FilterInterpolation, NamesTheWrongArgument) {
  const Operand image = output({1, 3, 4, 5}), flow = output({1, 2, 4, 5}), filter = output({1, 4, 4, 5});
  EXPECT_TRUE(
      is_rejected(filter_interpolation({image, image, filter}, image, {}), "flow must have shape [1, 2, 4, 5]"));
  EXPECT_TRUE(is_rejected(filter_interpolation({image, flow, image}, image, {}), "filter must have K * K channels"));
  EXPECT_TRUE(is_rejected(filter_interpolation_backward({image, flow, filter}, image, {{}, {}, flow}, {}),
                          "grad_filter must have shape [1, 4, 4, 5], got [1, 2, 4, 5]"));
}

FATOPS_TEST_EVERY_DTYPE(FilterInterpolation);

}  // namespace
}  // namespace fatops::tests
