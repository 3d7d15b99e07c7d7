#include "fixture.h"

namespace fatops::tests {
namespace {

// Random operands with the reference's results.
struct Example {
  Tensor a, b, grad_output;
  Tensor output, grad_a, grad_b;

  // Changes the operands before the reference sees them.
  using Edit = std::function<void(Example&)>;

  Example(const Sizes& sizes, const CorrelationParams& params, const Edit& edit = {})
      : a(random_tensor(sizes, 1)), b(random_tensor(sizes, 2)), grad_a(sizes), grad_b(sizes) {
    const int64_t radius = params.max_displacement / params.stride2, side = 2 * radius + 1;
    const int64_t first = params.max_displacement - params.padding, patch = params.kernel_size;
    const int64_t height = (sizes[2] - 2 * first - patch) / params.stride1 + 1;
    const int64_t width = (sizes[3] - 2 * first - patch) / params.stride1 + 1;
    output = Tensor({sizes[0], side * side, height, width});
    grad_output = random_tensor(output.sizes, 3);
    if (edit) edit(*this);
    const auto terms = static_cast<double>(sizes[1] * patch * patch);
    const auto inside = [&](int64_t y, int64_t x) { return y >= 0 && y < sizes[2] && x >= 0 && x < sizes[3]; };
    for (int64_t to = 0; to < output.count(); ++to) {
      const int64_t plane = to / (height * width), item = plane / (side * side);
      const int64_t down = (plane / side % side - radius) * params.stride2;
      const int64_t right = (plane % side - radius) * params.stride2;
      for (int64_t tap = 0; tap < patch * patch; ++tap) {
        const int64_t y = to / width % height * params.stride1 + first + tap / patch;
        const int64_t x = to % width * params.stride1 + first + tap % patch;
        if (!inside(y, x)) continue;
        const bool meets = inside(y + down, x + right);
        for (int64_t channel = 0; channel < sizes[1]; ++channel) {
          const int64_t own = ((item * sizes[1] + channel) * sizes[2] + y) * sizes[3] + x;
          const int64_t other = own + down * sizes[3] + right;
          output[to] += a[own] * (meets ? b[other] : 0) / terms;
          grad_a[own] += grad_output[to] * (meets ? b[other] : 0) / terms;
          if (meets) grad_b[other] += grad_output[to] * a[own] / terms;
        }
      }
    }
  }
};

class Correlation : public TargetTest {
 protected:
  void expect_matches_reference(const Sizes& sizes, const CorrelationParams& params, const Example::Edit& edit = {}) {
    SCOPED_TRACE(testing::PrintToString(sizes) + ", max_displacement " + std::to_string(params.max_displacement));
    const Example example(sizes, params, edit);
    const Operand a = input(example.a), b = input(example.b);
    const Operand result = output(example.output.sizes), grad_a = output(sizes), grad_b = output(sizes);
    run(correlation, a, b, params, result);
    run(correlation_backward, a, b, params, input(example.grad_output), grad_a, grad_b);
    EXPECT_TRUE(is_close(result, example.output));
    EXPECT_TRUE(is_close(grad_a, example.grad_a));
    EXPECT_TRUE(is_close(grad_b, example.grad_b));
  }

  // The first shape's rows are aligned for wide loads.
  void expect_matches_reference(const CorrelationParams& params) {
    for (const Sizes& sizes : {Sizes{1, 11, 7, 36}, Sizes{2, 1, 9, 13}}) expect_matches_reference(sizes, params);
  }
};

TEST_P(Correlation, AsInPwcNet) { expect_matches_reference({}); }

TEST_P(Correlation, WithDisplacementsTwoPixelsApart) { expect_matches_reference({8, 1, 8, 1, 2}); }

TEST_P(Correlation, WithOtherDisplacements) {
  expect_matches_reference({0, 1, 0, 1, 1});
  expect_matches_reference({5, 1, 5, 1, 1});
  expect_matches_reference({7, 1, 7, 1, 3});
}

TEST_P(Correlation, WithPatchesStridesAndOtherPadding) {
  expect_matches_reference({3, 3, 2, 1, 1});
  expect_matches_reference({0, 1, 2, 2, 2});
  expect_matches_reference({6, 5, 1, 3, 1});
}

TEST_P(Correlation, NanAndInfinityReachOnlyWhatDependsOnThem) {
  // A whole chunk of displacements, parts of chunks, and two poolings that leave pixels out.
  const CorrelationParams all_params[] = {{}, {2, 1, 2, 1, 1}, {10, 1, 10, 1, 2}, {4, 1, 4, 2, 1}, {1, 1, 4, 1, 1}};
  for_each_variant({"quads"}, [&] {
    for (const CorrelationParams& params : all_params) {
      for (const Sizes& sizes : {Sizes{1, 3, 7, 36}, Sizes{1, 2, 8, 29}}) {
        expect_matches_reference(sizes, params, [](Example& example) {
          put_non_finite(example.a, 1);
          put_non_finite(example.b, 2);
        });
        expect_matches_reference(sizes, params, [](Example& example) { put_non_finite(example.grad_output, 3); });
      }
    }
  });
}

TEST_P(Correlation, TakesStridedViewsAndLeavesOutAGradient) {
  const Example example({2, 3, 6, 8}, {});
  const Operand a = input(reversed_axes(example.a)), grad_output = input(reversed_axes(example.grad_output));
  const Operand grad_b = output(reversed_axes(example.b).sizes);
  run(correlation_backward, reversed_axes(a), input(example.b), CorrelationParams{}, reversed_axes(grad_output), View{},
      reversed_axes(grad_b));
  EXPECT_TRUE(is_close(grad_b, reversed_axes(example.grad_b)));
}

TEST_P(Correlation, MatchesOnRandomProblems) {
  for_each_trial({"quads"}, [&](Draw& draw) {
    const int reach = draw.between(0, 6);
    CorrelationParams params{reach, 1, reach, 1, draw.one_of({1, 1, 2, 3})};
    if (draw.one_in(3)) params = {draw.between(0, 7), draw.one_of({1, 3}), reach, draw.between(1, 3), params.stride2};
    const int least = std::max(2 * (reach - params.padding) + params.kernel_size, 1) - 1;
    expect_matches_reference({draw.between(1, 2), draw.size(12), least + draw.size(8), least + draw.size(40)}, params);
  });
}

TEST_P(Correlation, NamesTheWrongArgument) {
  const Operand a = output({1, 3, 4, 5}), volume = output({1, 81, 4, 5});
  EXPECT_TRUE(is_rejected(correlation(a, volume, {}, volume, {}), "b must have shape [1, 3, 4, 5], got [1, 81, 4, 5]"));
  EXPECT_TRUE(is_rejected(correlation(a, a, {}, a, {}), "output must have shape [1, 81, 4, 5]"));
  EXPECT_TRUE(is_rejected(correlation(a, a, {4, 2}, volume, {}), "kernel_size must be odd, got 2"));
  EXPECT_TRUE(is_rejected(correlation(a, a, {4, 1, 4, 1, 0}, volume, {}), "stride2 must be between 1 and"));
  EXPECT_TRUE(is_rejected(correlation(a, a, {0}, volume, {}), "a must be at least 9 pixels high and wide"));
}

FATOPS_TEST_EVERY_DTYPE(Correlation);

}  // namespace
}  // namespace fatops::tests
