#include <algorithm>
#include <cmath>

#include "fixture.h"

namespace fatops::tests {
namespace {

// Heights and widths. Sizes below 64 keep `random_tensor`'s locations off the pixel centres, where their gradient
// jumps.
using Levels = std::vector<std::pair<int64_t, int64_t>>;

constexpr int64_t kLevels = 3;
constexpr int64_t kPixels = 81;
Levels usual_levels() { return {{7, 9}, {3, 5}, {1, 3}}; }

// Random operands with the reference's results. There are `points[level]` samples of each level.
struct Example {
  int64_t queries, heads, channels;
  Levels levels;
  std::vector<int64_t> level_of_point, starts{0};
  Tensor value, locations, weights, grad_output;
  Tensor output, grad_value, grad_locations, grad_weights;

  Example(int64_t batch, int64_t query_count, int64_t head_count, int64_t channel_count, const Sizes& points,
          Levels shapes = usual_levels())
      : queries(query_count), heads(head_count), channels(channel_count), levels(std::move(shapes)) {
    for (int64_t level = 0; level < level_count(); ++level) {
      level_of_point.insert(level_of_point.end(), points[level], level);
      starts.push_back(starts.back() + levels[level].first * levels[level].second);
    }
    Sizes samples{batch, queries, heads, level_count(), points[0]};
    if (points != Sizes(level_count(), points[0])) samples = {batch, queries, heads, point_count()};
    weights = random_tensor(samples, 1, 0, 1);
    samples.push_back(2);
    locations = random_tensor(samples, 2, -0.25, 1.25);
    value = random_tensor({batch, starts.back(), heads, channels}, 3);
    grad_output = random_tensor({batch, queries, heads * channels}, 4);
    solve();
  }

  int64_t level_count() const { return static_cast<int64_t>(levels.size()); }
  int64_t point_count() const { return static_cast<int64_t>(level_of_point.size()); }

  Tensor level_shapes() const {
    Tensor shapes({level_count(), 2});
    for (int64_t level = 0; level < level_count(); ++level) {
      shapes[2 * level] = static_cast<double>(levels[level].first);
      shapes[2 * level + 1] = static_cast<double>(levels[level].second);
    }
    return shapes;
  }

  void solve(bool discrete = false) {
    output = Tensor(grad_output.sizes);
    grad_value = Tensor(value.sizes);
    grad_locations = Tensor(locations.sizes);
    grad_weights = Tensor(weights.sizes);
    for (int64_t sample = 0; sample < weights.count(); ++sample) {
      const int64_t level = level_of_point[sample % point_count()];
      const auto width = static_cast<double>(levels[level].second), height = static_cast<double>(levels[level].first);
      const double x = locations[2 * sample] * width - 0.5, y = locations[2 * sample + 1] * height - 0.5;
      if (!std::isfinite(x + y)) continue;
      if (discrete) {
        add_pixel(sample, std::clamp(std::trunc(y + 1), 0., height - 1), std::clamp(std::trunc(x + 1), 0., width - 1),
                  1);
        continue;
      }
      double slope_x = 0, slope_y = 0;
      for (const double row : {std::floor(y), std::floor(y) + 1}) {
        for (const double column : {std::floor(x), std::floor(x) + 1}) {
          if (row < 0 || row >= height || column < 0 || column >= width) continue;
          const double across = 1 - std::abs(x - column), down = 1 - std::abs(y - row);
          const double product = add_pixel(sample, row, column, across * down);
          slope_x += product * down * (column > x ? width : -width);
          slope_y += product * across * (row > y ? height : -height);
          grad_locations[2 * sample] = weights[sample] * slope_x;
          grad_locations[2 * sample + 1] = weights[sample] * slope_y;
        }
      }
    }
  }

  // Adds `share` of one pixel to a sample, and returns the pixel's product with the output's gradient.
  double add_pixel(int64_t sample, double row, double column, double share) {
    const int64_t level = level_of_point[sample % point_count()], head_row = sample / point_count();
    const int64_t pixel =
        starts[level] + static_cast<int64_t>(row) * levels[level].second + static_cast<int64_t>(column);
    const int64_t from = ((head_row / (heads * queries) * starts.back() + pixel) * heads + head_row % heads) * channels;
    double product = 0;
    for (int64_t channel = 0, to = head_row * channels; channel < channels; ++channel, ++to) {
      output[to] += weights[sample] * share * value[from + channel];
      grad_value[from + channel] += weights[sample] * share * grad_output[to];
      product += value[from + channel] * grad_output[to];
    }
    grad_weights[sample] += share * product;
    return product;
  }

  // Sets the locations and weights as the fused form defines them, and returns the loss that has `grad_output`.
  double solve_fused(const Tensor& offsets, const Tensor& logits, const Tensor& references) {
    const int64_t anchors = references.sizes[2], size = references.sizes[3], points = point_count();
    for (int64_t sample = 0; sample < weights.count(); ++sample) {
      double total = 0;
      for (int64_t point = 0; point < points; ++point) total += std::exp(logits[sample / points * points + point]);
      weights[sample] = std::exp(logits[sample]) / total;
      const int64_t level = level_of_point[sample % points];
      const int64_t anchor = (sample / (points * heads) * anchors + level % anchors) * size;
      for (const int axis : {0, 1}) {
        const double scale = size == 2 ? 1 / static_cast<double>(axis == 0 ? levels[level].second : levels[level].first)
                                       : references[anchor + 2 + axis] * 0.5 / static_cast<double>(logits.sizes[4]);
        locations[2 * sample + axis] = references[anchor + axis] + offsets[2 * sample + axis] * scale;
      }
    }
    solve();
    double loss = 0;
    for (int64_t index = 0; index < output.count(); ++index) loss += output[index] * grad_output[index];
    return loss;
  }
};

std::vector<std::string> general_kernels() {
  return {"at_once", "at_once,by_owner,few_queries", "at_once,by_owner,by_cell,usual_heads"};
}

class DeformAttn : public TargetTest {
 protected:
  // Keeps an operand alive until the end of the test.
  View keep(const Operand& array) { return arrays_.emplace_back(array); }

  DeformAttnInputs inputs_of(const Example& example, DType samples = dtype()) {
    DeformAttnInputs inputs;
    inputs.value = keep(input(example.value));
    inputs.spatial_shapes = keep(to_array(example.level_shapes(), DType::i64, Device::cpu()));
    inputs.locations = keep(input(example.locations, samples));
    inputs.weights = keep(input(example.weights, samples));
    return inputs;
  }

  void expect_matches(const Example& example, const DeformAttnInputs& inputs) {
    const Operand result = output(example.output.sizes), value = output(example.value.sizes);
    const Operand locations = output(example.locations.sizes, inputs.locations.dtype);
    const Operand weights = output(example.weights.sizes, inputs.weights.dtype);
    run(ms_deformable_im2col, inputs, result);
    run(ms_deformable_col2im, inputs, View{}, input(example.grad_output),
        DeformAttnGradients{value, locations, weights, {}});
    EXPECT_TRUE(is_close(result, example.output));
    EXPECT_TRUE(is_close(value, example.grad_value));
    EXPECT_TRUE(is_close(locations, example.grad_locations));
    EXPECT_TRUE(is_close(weights, example.grad_weights));
  }

  // With each kernel that sums the gradient of `value`, and each that gathers.
  void for_each_kernel(const std::function<void()>& body) {
    for (const bool deterministic : {false, true}) {
      SCOPED_TRACE(deterministic ? "deterministic" : "not deterministic");
      run.context.deterministic = deterministic;
      for_each_variant(general_kernels(), body);
    }
  }

  void expect_only_nan(const DeformAttnInputs& inputs, const Example& example) {
    const Operand grad_output = input(example.grad_output);
    // Zeros, since poison is NaN already.
    const auto zeros = [&](const Tensor& like) { return input(Tensor(like.sizes)); };
    const Operand forward = zeros(example.output), value = zeros(example.value), weights = zeros(example.weights);
    const Operand locations = zeros(example.locations), value_alone = zeros(example.value);
    const bool fused = inputs.reference_points.present();
    const Operand references = fused ? input(Tensor({1, example.queries, 1, 2})) : Operand{};
    run(ms_deformable_im2col, inputs, forward);
    run(ms_deformable_col2im, inputs, grad_output, grad_output,
        DeformAttnGradients{value, locations, weights, references});
    run(ms_deformable_col2im, inputs, grad_output, grad_output, DeformAttnGradients{value_alone, {}, {}, {}});
    for (const Operand& operand : {forward, value, locations, weights, value_alone, fused ? references : forward}) {
      const std::vector<double> values = to_tensor(operand).values;
      EXPECT_TRUE(std::all_of(values.begin(), values.end(), [](double element) { return std::isnan(element); }));
    }
  }

 private:
  std::vector<Operand> arrays_;
};

TEST_P(DeformAttn, MatchesForAnyNumberOfChannels) {
  for (const int64_t channels : {1, 7, 16, 32, 64, 130}) {
    SCOPED_TRACE(channels);
    const Example example(2, 11, 3, channels, {4, 4, 4});
    expect_matches(example, inputs_of(example));
  }
}

TEST_P(DeformAttn, MatchesWhenManyQueriesShareEachPixel) {
  for (const int64_t queries : {600, 2100}) {
    const Example example(1, queries, 2, 32, {4, 4, 4});
    expect_matches(example, inputs_of(example));
  }
}

TEST_P(DeformAttn, MatchesWithFp32SamplesForAnyNumberOfQueriesAndPoints) {
  for (const auto& [queries, points] : {std::pair{1, 1}, {kPixels, 4}, {45, 5}, {9, 13}, {700, 1}}) {
    SCOPED_TRACE(testing::PrintToString(std::pair{queries, points}));
    const Example example(3, queries, 2, 32, {points, points, points});
    expect_matches(example, inputs_of(example, DType::f32));
  }
  const Example example(1, 19, 2, 32, {4, 4, 4});
  for_each_kernel([&] { expect_matches(example, inputs_of(example, DType::f32)); });
}

// The last has a level of one row, which the kernel for many queries redoes.
TEST_P(DeformAttn, MatchesForAnEncoder) {
  for (const Levels& levels : {Levels{{5, 3}, {19, 13}, {10, 7}}, Levels{{18, 18}, {1, 5}}}) {
    const bool has_three = levels.size() == 3;
    Example example(1, has_three ? 332 : 329, 8, 32, has_three ? Sizes{4, 4, 4} : Sizes{12, 12}, levels);
    for (Tensor* operand : {&example.value, &example.weights, &example.locations}) put_non_finite(*operand, 1);
    example.value[0] = NAN;
    example.solve();
    for_each_variant({"few_queries"}, [&] {
      const Operand result = output(example.output.sizes);
      run(ms_deformable_im2col, inputs_of(example, DType::f32), result);
      EXPECT_TRUE(is_close(result, example.output));
    });
  }
}

TEST_P(DeformAttn, WithNoQueriesZeroesTheValueGradient) {
  const Example example(2, 0, 2, 8, {2, 2, 2});
  expect_matches(example, inputs_of(example));
}

TEST_P(DeformAttn, EmptyOperandsTakeNoTimeHoweverManyHeadsTheyHave) {
  constexpr int64_t kMany = int64_t{1} << 26;
  DeformAttnInputs inputs;
  inputs.value = keep(output({kMany, 2, kMany, 0}));
  inputs.spatial_shapes = keep(to_array({{1, 2}, {1, 2}}, DType::i64, Device::cpu()));
  inputs.locations = keep(output({kMany, 0, kMany, 1, 0, 2}));
  inputs.weights = keep(output({kMany, 0, kMany, 1, 0}));
  const Operand result = output({kMany, 0, 0});
  EXPECT_NO_THROW(run(ms_deformable_im2col, inputs, result));
  EXPECT_NO_THROW(run(ms_deformable_col2im, inputs, View{}, result,
                      DeformAttnGradients{inputs.value, inputs.locations, inputs.weights, {}}));
}

TEST_P(DeformAttn, TakesLevelTablesOnTheOperandsDevice) {
  const Example example(2, 11, 2, 32, {2, 2, 2});
  DeformAttnInputs inputs = inputs_of(example);
  for (const DType index : {DType::i32, DType::i64}) {
    inputs.spatial_shapes = keep(to_array(example.level_shapes(), index, device()));
    inputs.level_starts = keep(to_array({{kLevels}, {0, 63, 78}}, index, device()));
    expect_matches(example, inputs);
  }
}

TEST_P(DeformAttn, AWrongLevelTableIsRefusedOnTheHostAndGivesOnlyNanOnAGpu) {
  struct Table {
    std::vector<double> shapes, starts;
    bool covers;
  };
  const Table tables[] = {
      {{7, 9, 3, 5, 2, 3}, {0, 63, 78}, false},  // A level reaches beyond the values.
      {{7, 9, 3, 5, 1, 3}, {0, -1, 78}, false},
      {{7, 9, 3, 5, 1, 2}, {}, false},          // A pixel is left over.
      {{7, 9, 4, 4, 1, 3}, {0, 63, 78}, true},  // Each lies inside, but there is a pixel too many.
  };
  const Example example(1, 3, 2, 32, {2, 2, 2});
  for (const Table& table : tables) {
    SCOPED_TRACE(testing::PrintToString(std::pair{table.shapes, table.starts}));
    DeformAttnInputs inputs = inputs_of(example);
    inputs.spatial_shapes = keep(input({{kLevels, 2}, table.shapes}, DType::i64));
    if (!table.starts.empty()) inputs.level_starts = keep(input({{kLevels}, table.starts}, DType::i32));
    inputs.levels_cover_value = table.covers;
    if (table.covers) inputs.reference_points = keep(input(random_tensor({1, example.queries, 1, 2}, 5, 0, 1)));
    if (device().is_cuda()) {
      for_each_kernel([&] { expect_only_nan(inputs, example); });
    } else {
      EXPECT_TRUE(is_rejected(ms_deformable_im2col(inputs, output(example.output.sizes), {}), "value's 81 pixels"));
    }
  }
}

TEST_P(DeformAttn, LevelsMayComeInAnyOrderOrLeaveGaps) {
  Example example(2, 5, 2, 32, {2, 2, 2});
  example.starts = {18, 0, 15, kPixels};
  for (const bool covers : {true, false}) {
    if (!covers) example.levels[1] = {3, 3};
    example.solve();
    DeformAttnInputs inputs = inputs_of(example);
    inputs.spatial_shapes = keep(input(example.level_shapes(), DType::i32));
    inputs.level_starts = keep(input({{kLevels}, {18, 0, 15}}, DType::i64));
    inputs.levels_cover_value = covers;
    expect_matches(example, inputs);
  }
}

TEST_P(DeformAttn, NanAndInfinityReachOnlyWhatDependsOnThem) {
  for (const auto operand : {&Example::value, &Example::weights, &Example::locations, &Example::grad_output}) {
    for (const bool discrete : {false, true}) {
      if (discrete && operand == &Example::locations) continue;  // It clamps them.
      Example example(1, 9, 2, 32, {3, 3, 3});
      for (const unsigned seed : {1, 2}) put_non_finite(example.*operand, seed);
      if (operand == &Example::value) example.value[0] = NAN;  // What a sample off the map may be made to read.
      example.solve(discrete);
      DeformAttnInputs inputs = inputs_of(example);
      inputs.discrete = discrete;
      for_each_kernel([&] { expect_matches(example, inputs); });
    }
  }
}

TEST_P(DeformAttn, TakesADifferentNumberOfPointsOnEachLevel) {
  const Example example(2, 11, 2, 32, {3, 6, 1});
  DeformAttnInputs inputs = inputs_of(example);
  inputs.points_per_level = keep(to_array({{kLevels}, {3, 6, 1}}, DType::i64, Device::cpu()));
  expect_matches(example, inputs);
}

TEST_P(DeformAttn, DiscreteSamplingTakesOnePixel) {
  Example example(2, 11, 2, 32, {2, 2, 2});
  example.solve(true);
  DeformAttnInputs inputs = inputs_of(example);
  inputs.discrete = true;
  for (const bool deterministic : {false, true}) {
    run.context.deterministic = deterministic;
    expect_matches(example, inputs);
  }
}

TEST_P(DeformAttn, SkipsSamplesThatAreNanOrFarAway) {
  Example example(1, 3, 2, 32, {2, 2, 2});
  example.locations[0] = NAN;
  example.locations[3] = 32768;
  example.locations[4] = -32768;
  example.solve();
  expect_matches(example, inputs_of(example));
}

TEST_P(DeformAttn, TakesStridedViewsAndLocationsOfAnotherDtype) {
  const Example example(2, 11, 3, 8, {2, 2, 2});
  DeformAttnInputs inputs = inputs_of(example);
  inputs.value = reversed_axes(keep(input(reversed_axes(example.value))));
  inputs.locations = reversed_axes(keep(to_array(reversed_axes(example.locations), DType::f32, device())));
  expect_matches(example, inputs);
}

TEST_P(DeformAttn, RepeatsTheValueGradientBitForBitOnRequest) {
  run.context.deterministic = true;
  for (const auto& [queries, channels] : {std::pair{300, 32}, {2100, 32}, {300, 7}}) {
    const Example example(2, queries, 2, channels, {4, 4, 4});
    const Operand first = output(example.value.sizes), second = output(example.value.sizes);
    for (const Operand& gradient : {first, second}) {
      run(ms_deformable_col2im, inputs_of(example), View{}, keep(input(example.grad_output)),
          DeformAttnGradients{gradient, {}, {}, {}});
    }
    EXPECT_TRUE(is_close(first, example.grad_value));
    EXPECT_EQ(to_tensor(first).values, to_tensor(second).values);
  }
}

TEST_P(DeformAttn, FusedFormMatchesForPointsAndBoxes) {
  for (const Sizes& sizes : {Sizes{1, 3, kLevels, 2}, Sizes{1, 3, 1, 4}}) {
    SCOPED_TRACE(testing::PrintToString(sizes));
    Example example(1, 3, 2, sizes[3] == 2 ? 32 : 8, {2, 2, 2});
    Tensor offsets = example.locations = random_tensor(example.locations.sizes, 5);
    Tensor logits = example.weights = random_tensor(example.weights.sizes, 6);
    // Multiples of 1/64, so that adding an offset cannot reach a pixel centre.
    Tensor references = random_tensor(sizes, 7, 0, 0.5);
    for (double& reference : references.values) reference *= 2;
    DeformAttnInputs inputs = inputs_of(example);
    inputs.reference_points = keep(input(references));

    const Operand result = output(example.output.sizes), grad_value = output(example.value.sizes);
    const Operand grad_offsets = output(offsets.sizes), grad_logits = output(logits.sizes),
                  grad_references = output(sizes);
    run(ms_deformable_im2col, inputs, result);
    run(ms_deformable_col2im, inputs, result, input(example.grad_output),
        DeformAttnGradients{grad_value, grad_offsets, grad_logits, grad_references});

    const auto loss = [&] { return example.solve_fused(offsets, logits, references); };
    constexpr double kDifferencingError = 1e-7;
    EXPECT_TRUE(is_close(grad_offsets, numeric_gradient(offsets, loss), kDifferencingError));
    EXPECT_TRUE(is_close(grad_logits, numeric_gradient(logits, loss), kDifferencingError));
    EXPECT_TRUE(is_close(grad_references, numeric_gradient(references, loss), kDifferencingError));
    loss();
    EXPECT_TRUE(is_close(result, example.output));
    EXPECT_TRUE(is_close(grad_value, example.grad_value));
  }
}

TEST_P(DeformAttn, MatchesOnRandomProblems) {
  for_each_trial(general_kernels(), [&](Draw& draw) {
    Levels levels(draw.between(1, 5));
    for (auto& level : levels) level = {draw.size(20), draw.size(20)};
    Sizes points(levels.size(), draw.one_of({4, draw.size(6)}));
    if (draw.one_in(4)) std::generate(points.begin(), points.end(), [&] { return draw.size(6); });
    const int channels = draw.one_of({32, 32, 4 * draw.size(20), draw.size(40)});
    const Sizes sizes{draw.between(1, 2), draw.size(100), draw.between(1, 4), channels};
    SCOPED_TRACE(testing::PrintToString(std::tuple{sizes, levels, points}));
    Example example(sizes[0], sizes[1], sizes[2], channels, points, levels);
    DeformAttnInputs inputs = inputs_of(example, draw.one_of({dtype(), DType::f32}));
    inputs.discrete = draw.one_in(6);
    if (inputs.discrete) example.solve(true);
    if (draw.one_in(2)) inputs.spatial_shapes = input(example.level_shapes(), draw.one_of({DType::i32, DType::i64}));
    if (example.weights.sizes.size() == 4) {
      const Tensor counts({example.level_count()}, {points.begin(), points.end()});
      inputs.points_per_level = keep(to_array(counts, DType::i64, Device::cpu()));
    }
    expect_matches(example, inputs);
  });
}

TEST_P(DeformAttn, NamesTheWrongArgument) {
  const DeformAttnInputs good = inputs_of(Example(1, 2, 2, 4, {2, 2, 2}));
  const Operand result = output({1, 2, 8});
  const auto with = [&](View DeformAttnInputs::* operand, const Operand& replacement) {
    DeformAttnInputs inputs = good;
    inputs.*operand = replacement;
    return ms_deformable_im2col(inputs, result, {});
  };
  EXPECT_TRUE(
      is_rejected(with(&DeformAttnInputs::value, output({1, 80, 2, 4})), "inside value's 80 pixels, got level 2"));
  EXPECT_TRUE(is_rejected(with(&DeformAttnInputs::weights, output({1, 2, 2, 3, 1})),
                          "weights must have shape [1, 2, 2, 3, 2]"));
  EXPECT_TRUE(
      is_rejected(with(&DeformAttnInputs::spatial_shapes, output({3, 2})), "spatial_shapes must be int32 or int64"));
  EXPECT_TRUE(
      is_rejected(with(&DeformAttnInputs::reference_points, output({1, 2, 3, 3})), "reference_points must have shape"));
  EXPECT_TRUE(
      is_rejected(ms_deformable_col2im(good, {}, output({1, 2, 9}), {}, {}), "grad_output must have shape [1, 2, 8]"));

  DeformAttnInputs fused = good;
  fused.reference_points = keep(output({1, 2, 3, 4}));
  fused.box_scale = NAN;
  EXPECT_TRUE(is_rejected(ms_deformable_im2col(fused, result, {}), "box_scale must be finite, got nan"));
  fused.weights = result;
  EXPECT_TRUE(is_rejected(ms_deformable_im2col(fused, result, {}), "the logits in weights must have shape"));
}

FATOPS_TEST_EVERY_DTYPE(DeformAttn);

}  // namespace
}  // namespace fatops::tests
