#include <algorithm>
#include <cmath>

#include "fixture.h"
#include "resampling.h"

namespace fatops::tests {
namespace {

Tensor magnitudes(Tensor tensor) {
  for (double& value : tensor.values) value = std::abs(value);
  return tensor;
}

// Of the finite elements.
double largest(const Tensor& tensor) {
  double most = 0;
  for (const double value : tensor.values) most = std::isfinite(value) ? std::max(most, std::abs(value)) : most;
  return most;
}

// What a test does to the ordinary operands.
struct Edits {
  std::function<void(Tensor&)> x, down_filter;
  std::function<void(Tensor&)> changes;  // To the gradient of y, and to the change of x.
};

Tensor edited(Tensor tensor, const std::function<void(Tensor&)>& edit) {
  if (edit) edit(tensor);
  return tensor;
}

// Random taps, scaled by a power of two so that filtering roughly keeps the magnitude.
Tensor random_filter(const Sizes& taps, unsigned seed) {
  Tensor filter = random_tensor(taps, seed, -1, 1);
  for (double& tap : filter.values) tap /= taps.size() == 1 ? 2 : 8;
  return filter;
}

// The reference. A sample within rounding of a kink may take either piece, so a derivative comes with the most that
// such samples can change each of its elements.
class Example {
 public:
  struct Derivative {
    Tensor value;
    Tensor doubt;
  };

  Tensor x, bias, up_filter, down_filter, y;

  Example(const Sizes& sizes, const Sizes& up_taps, const Sizes& down_taps, const FilteredLreluParams& params,
          double rounding, const Edits& edits = {})
      : x(edited(random_tensor(sizes, 1), edits.x)),
        bias(random_tensor({sizes[1]}, 2, -0.5, 0.5)),
        up_filter(random_filter(up_taps, 3)),
        down_filter(edited(random_filter(down_taps, 4), edits.down_filter)),
        up_params_{{params.up, 1, params.pad_left, params.pad_right},
                   {params.up, 1, params.pad_top, params.pad_bottom},
                   params.flip_filter,
                   params.gain * params.up * params.up},
        down_params_{{1, params.down}, {1, params.down}, params.flip_filter},
        slopes_(up().apply(biased(x, bias))),
        doubtful_(slopes_.sizes) {
    Tensor samples = slopes_;
    const double margin = rounding * largest(samples);
    for (int64_t index = 0; index < samples.count(); ++index) {
      const double slope = samples[index] < 0 ? params.slope : 1;
      const double unclamped = samples[index] * slope;
      const bool near_kink =
          std::abs(samples[index]) < margin || std::abs(std::abs(unclamped) - params.clamp) < margin * slope;
      doubtful_[index] = near_kink ? std::max(params.slope, 1.0) : 0;
      slopes_[index] = std::abs(unclamped) > params.clamp ? 0 : slope;
      samples[index] = std::clamp(unclamped, -params.clamp, params.clamp);
    }
    y = down().apply(samples);
  }

  Derivative backward(const Tensor& grad_y) const {
    const Tensor samples = down().adjoint(grad_y);
    return {up().adjoint(product(samples, slopes_)), up(true).adjoint(product(magnitudes(samples), doubtful_))};
  }

  Derivative tangent(const Tensor& x_change, const Tensor& bias_change) const {
    const Tensor samples = up().apply(biased(x_change, bias_change));
    return {down().apply(product(samples, slopes_)), down(true).apply(product(magnitudes(samples), doubtful_))};
  }

 private:
  static Tensor biased(Tensor planes, const Tensor& bias) {
    for (int64_t index = 0; index < planes.count(); ++index)
      planes[index] += bias[index / (planes.sizes[2] * planes.sizes[3]) % bias.count()];
    return planes;
  }

  // A clamped sample depends on nothing, however large.
  static Tensor product(Tensor first, const Tensor& second) {
    for (int64_t index = 0; index < first.count(); ++index)
      first[index] = second[index] == 0 ? 0 : first[index] * second[index];
    return first;
  }

  PlainResampler up(bool bound = false) const {
    return {x.sizes, bound ? magnitudes(up_filter) : up_filter, up_params_};
  }
  PlainResampler down(bool bound = false) const {
    return {slopes_.sizes, bound ? magnitudes(down_filter) : down_filter, down_params_};
  }

  Upfirdn2dParams up_params_, down_params_;
  Tensor slopes_, doubtful_;
};

class FilteredLrelu : public TargetTest {
 protected:
  // Relative to the largest element. 16-bit types may be rounded between the passes.
  static double rounding() {
    return dtype() == DType::f16 ? 0x1p-10 : dtype() == DType::bf16 ? 0x1p-7 : dtype() == DType::f32 ? 1e-6 : 1e-14;
  }

  static bool is_near(double actual, double expected, double allowed) {
    return std::isfinite(expected) ? std::abs(actual - expected) <= allowed : is_same_non_finite(actual, expected);
  }

  static testing::AssertionResult is_within(const Operand& array, const Example::Derivative& expected) {
    const Tensor actual = to_tensor(array);
    const double allowed = 2 * rounding() * largest(expected.value);
    for (int64_t index = 0; index < actual.count(); ++index) {
      if (!std::isfinite(expected.doubt[index])) continue;
      if (!is_near(actual[index], expected.value[index], allowed + expected.doubt[index])) {
        return testing::AssertionFailure() << "element " << index << " of " << testing::PrintToString(actual.sizes)
                                           << " is " << actual[index] << ", not " << expected.value[index];
      }
    }
    return testing::AssertionSuccess();
  }

  static void expect_channel_sums(const Operand& sums, const Operand& planes) {
    const Tensor elements = to_tensor(planes), actual = to_tensor(sums);
    Tensor expected(actual.sizes);
    for (int64_t index = 0; index < elements.count(); ++index) {
      expected[index / (elements.sizes[2] * elements.sizes[3]) % expected.count()] += elements[index];
    }
    const double allowed = rounding() * largest(elements) * std::sqrt(elements.count());
    for (int64_t channel = 0; channel < actual.count(); ++channel)
      EXPECT_PRED3(is_near, actual[channel], expected[channel], allowed);
  }

  void expect_matches_reference(const Sizes& sizes, const Sizes& up_taps, const Sizes& down_taps,
                                const FilteredLreluParams& params, const Edits& edits = {}) {
    SCOPED_TRACE(testing::PrintToString(std::vector{sizes, up_taps, down_taps}));
    const Example example(sizes, up_taps, down_taps, params, rounding(), edits);
    const Operand up = input(example.up_filter, DType::f32), down = input(example.down_filter, DType::f32);
    const FilteredLreluFilters filters{up, down};
    const Operand y = output(example.y.sizes), unrecorded = output(example.y.sizes), y_change = output(example.y.sizes);
    const Operand pieces = output({filtered_lrelu_piece_bytes(y, down, params.down)}, DType::u8);
    run(filtered_lrelu, input(example.x), filters, input(example.bias), params, y, pieces);
    run(filtered_lrelu, input(example.x), filters, input(example.bias), params, unrecorded, View{});
    EXPECT_TRUE(is_within(y, {example.y, Tensor(example.y.sizes)}));
    EXPECT_TRUE(bytes_of(unrecorded.dense()) == bytes_of(y.dense()));

    const Tensor grad_y = edited(random_tensor(example.y.sizes, 5), edits.changes);
    const Operand grad_x = output(sizes), grad_bias = output({sizes[1]}, DType::f64);
    run(filtered_lrelu_backward, input(grad_y), filters, pieces, params, grad_x, grad_bias);
    EXPECT_TRUE(is_within(grad_x, example.backward(grad_y)));
    expect_channel_sums(grad_bias, grad_x);

    const Tensor x_change = edited(random_tensor(sizes, 6), edits.changes), bias_change = random_tensor({sizes[1]}, 7);
    run(filtered_lrelu_tangent, input(x_change), filters, input(bias_change), pieces, params, y_change);
    EXPECT_TRUE(is_within(y_change, example.tangent(x_change, bias_change)));
  }

  // With each pair of factors and form of filter that the fast kernels have, and with filters that they fill up.
  void expect_each_kernel_matches(double clamp, const Edits& edits) {
    for_each_variant({"tensor_cores", "tensor_cores,strips"}, [&] {
      expect_matches_reference({1, 2, 24, 28}, {12}, {12}, {2, 2, 9, 8, 9, 8, false, 1.5, 0.2, clamp}, edits);
      expect_matches_reference({1, 1, 16, 20}, {24}, {12}, {4, 2, -6, -9, -6, -9, false, 1, 0.2, clamp}, edits);
      expect_matches_reference({1, 1, 20, 22}, {12}, {12, 12}, {2, 2, 11, 10, 11, 10, false, 1, 0.2, clamp}, edits);
      expect_matches_reference({1, 2, 18, 20}, {7}, {3, 8}, {2, 2, 6, 6, 4, 5, true, 1.5, 0.2, clamp}, edits);
    });
  }
};

TEST_P(FilteredLrelu, DoublesAndHalves) {
  expect_matches_reference({2, 2, 9, 12}, {12}, {12}, {2, 2, 9, 8, 9, 8, false, 1.5, 0.2, 2});
  expect_matches_reference({1, 1, 12, 116}, {12}, {12}, {2, 2, -11, -12, 8, 3, true, 1, 0, kNoClamp});
  expect_matches_reference({1, 1, 90, 6}, {11}, {7}, {2, 2, 42, 2, -4, 7, false, 1, 0.25, 1});
}

TEST_P(FilteredLrelu, QuadruplesAndHalves) {
  expect_matches_reference({1, 2, 14, 42}, {24}, {12}, {4, 2, -6, -9, -6, -9, false, 1.5, 0.2, 16});
  expect_matches_reference({1, 1, 76, 6}, {21}, {12}, {4, 2, 19, 3, 7, 0, true, 1, 0.2, 16});
}

TEST_P(FilteredLrelu, DoublesAndQuarters) {
  expect_matches_reference({1, 1, 24, 80}, {12}, {24}, {2, 4, 13, 14, 5, 8, false, 1, 0.2, 2});
}

TEST_P(FilteredLrelu, TakesFiltersThatAreNotSeparable) {
  expect_matches_reference({1, 1, 14, 52}, {12}, {12, 12}, {2, 2, 11, 10, 11, 10, false, 1.5, 0.2, 2});
  expect_matches_reference({1, 1, 11, 20}, {24}, {12, 12}, {4, 2, -2, -5, -2, -5, false, 1.5, 0.2, 16});
  expect_matches_reference({1, 1, 10, 12}, {5, 12}, {9, 4}, {2, 2, 3, 6, 4, 1, true, 1, 0.2, 1});
  expect_matches_reference({1, 1, 8, 8}, {24, 19}, {3, 3}, {4, 2, 4, 5, 1, 2, false, 1, 0.2, 16});
}

TEST_P(FilteredLrelu, TakesOddWidthsAndSteepSlopes) {
  expect_matches_reference({1, 2, 9, 37}, {12}, {12}, {2, 2, 9, 8, 10, 7, false, 1, 0.2, 2});
  expect_matches_reference({1, 1, 9, 21}, {12}, {12, 12}, {2, 2, 11, 10, 11, 10, false, 1, 0.2, 2});
  expect_matches_reference({1, 1, 9, 14}, {24}, {12}, {4, 2, 9, 8, 9, 8, false, 1, 2.5, 16});
}

TEST_P(FilteredLrelu, TakesAnyFactors) {
  expect_matches_reference({2, 1, 9, 19}, {3, 5}, {4, 2}, {3, 1, -2, 4, 5, -1, false, 1, 0.2, 1});
  expect_matches_reference({1, 2, 70, 9}, {2}, {3}, {1, 5, 1, 82, 0, 13, true, 2, 0.5, 0.5});
  expect_matches_reference({1, 1, 12, 12}, {15}, {19}, {2, 2, 9, 8, 9, 8, false, 1, 0.2, 2});
}

TEST_P(FilteredLrelu, TheClampStopsAnInfinitePixel) {
  const auto in_the_middle = [](Tensor& x) { x[(x.sizes[2] + 1) * x.sizes[3] / 2] = INFINITY; };
  expect_each_kernel_matches(16, {in_the_middle, {}, {}});
}

TEST_P(FilteredLrelu, NanAndInfinityReachOnlyWhatDependsOnThem) {
  const auto anywhere = [](Tensor& tensor) { put_non_finite(tensor, 1); };
  expect_each_kernel_matches(kNoClamp, {anywhere, {}, anywhere});
}

TEST_P(FilteredLrelu, ClampedSamplesStopGradientsThatAreNotFinite) {
  // Positive filters take the middle of this plateau far beyond the clamp. Round it the input is ordinary.
  Tensor x = random_tensor({1, 1, 40, 40}, 1), grad_y = random_tensor(x.sizes, 2);
  for (int64_t index = 0; index < x.count(); ++index) {
    if (std::abs(index / 40 - 20) < 10 && std::abs(index % 40 - 20) < 10) x[index] = 1024;
  }
  const Operand filter = input(random_tensor({12}, 3, 0, 0.25), DType::f32);
  const FilteredLreluFilters filters{filter, filter};
  const FilteredLreluParams params{2, 2, 11, 10, 11, 10, false, 1, 0.2, 16};
  for_each_variant({"tensor_cores", "tensor_cores,strips"}, [&] {
    const Operand y = output(x.sizes), pieces = output({filtered_lrelu_piece_bytes(y, filter, 2)}, DType::u8);
    run(filtered_lrelu, input(x), filters, View{}, params, y, pieces);
    const Operand ordinary = output(x.sizes), grad_x = output(x.sizes), grad_bias = output({1}, DType::f64);
    grad_y[20 * 40 + 20] = 0;
    run(filtered_lrelu_backward, input(grad_y), filters, pieces, params, ordinary, View{});
    grad_y[20 * 40 + 20] = INFINITY;
    run(filtered_lrelu_backward, input(grad_y), filters, pieces, params, grad_x, grad_bias);
    EXPECT_TRUE(is_within(grad_x, {to_tensor(ordinary), Tensor(x.sizes)}));
    expect_channel_sums(grad_bias, grad_x);
  });
}

TEST_P(FilteredLrelu, SamplesMayPassTheRangeOfFp16) {
  const auto times = [](double factor) {
    return [=](Tensor& tensor) {
      for (double& value : tensor.values) value *= factor;
    };
  };
  expect_each_kernel_matches(kNoClamp, {times(0x1p15), times(0x1p-4), {}});
}

TEST_P(FilteredLrelu, TakesMorePlanesThanAVectorHasLanes) {
  expect_matches_reference({3, 7, 4, 18}, {12}, {12}, {2, 2, 9, 8, 9, 8, false, 1, 0.2, 2});
}

TEST_P(FilteredLrelu, TakesWideRows) {
  expect_matches_reference({1, 1, 4, 300}, {12}, {12}, {2, 2, 9, 8, 9, 8, false, 1, 0.2, 2});
  expect_matches_reference({1, 1, 7, 550}, {4}, {2}, {2, 3, -5, 2, 1, 1, false, 1, 0.2, 1});
  expect_matches_reference({1, 1, 3, 560}, {2}, {2, 5}, {3, 2, 40, -3, 0, 2, true, 1, 0.2, 1});
}

TEST_P(FilteredLrelu, KeepsNoPaddingInTheWorkspace) {
  const Operand x = output({1, 1, 4, 4}), y = output({1, 1, 5, 5}), taps = output({4000});
  Context context;
  context.size_only = true;
  const Status status = filtered_lrelu(x, {taps, {}}, {}, {1, 1, 2000, 2000, 2000, 2000}, y, {}, context);
  check(status);
  EXPECT_LT(status.workspace_bytes, 16 << 20);
}

TEST_P(FilteredLrelu, TakesStridedViews) {
  const FilteredLreluParams params{2, 2, 9, 8, 9, 8};
  const Example example({2, 3, 6, 8}, {12}, {12}, params, rounding());
  const Operand x = input(reversed_axes(example.x)), y = output(reversed_axes(example.y).sizes);
  const Operand up = input(example.up_filter), down = input(example.down_filter);
  run(filtered_lrelu, reversed_axes(x), FilteredLreluFilters{up, down}, input(example.bias), params, reversed_axes(y),
      View{});
  EXPECT_TRUE(is_within(y, {reversed_axes(example.y), Tensor(example.y.sizes)}));
}

TEST_P(FilteredLrelu, MatchesOnRandomProblems) {
  for_each_trial({"tensor_cores", "tensor_cores,strips"}, [&](Draw& draw) {
    const Resampling factors = draw.one_of<Resampling>({{2, 2}, {2, 2}, {4, 2}, {2, 4}, {draw.size(3), draw.size(3)}});
    const auto taps = [&](int factor) {
      const auto count = [&] { return draw.one_in(2) ? 6 * factor : draw.size(7 * factor); };
      return factor <= 2 && draw.one_in(3) ? Sizes{count(), count()} : Sizes{count()};
    };
    const Sizes up_taps = taps(factors.up), down_taps = taps(factors.down);
    // The tensor cores take only even widths.
    const Sizes sizes{1, draw.between(1, 2), draw.size(40 / factors.up),
                      2 * draw.size(40 / factors.up) - (draw.one_in(4) ? 1 : 0)};
    const Resampling x = with_random_padding(factors, sizes[3], up_taps.back() + down_taps.back() - 1, draw);
    const Resampling y = with_random_padding(factors, sizes[2], up_taps.front() + down_taps.front() - 1, draw);
    expect_matches_reference(
        sizes, up_taps, down_taps,
        {factors.up, factors.down, x.pad_before, x.pad_after, y.pad_before, y.pad_after, draw.one_in(2),
         draw.one_of({1.0, 1.5}), draw.one_of({0.0, 0.2, 0.2, 2.5}), draw.one_of({kNoClamp, 2.0, 16.0})});
  });
}

TEST_P(FilteredLrelu, ScalesPlanesAndClearsSpareChannels) {
  for_each_trial({"interleaved_tensor_cores", "interleaved_tensor_cores,tensor_cores,strips"}, [&](Draw& draw) {
    const int up = draw.one_of({2, 4}), padded = draw.one_of({3, 8, 24}), channels = padded - draw.between(0, 2);
    const Sizes sizes{1, channels, draw.size((padded > 8 ? 12 : 60) / up), draw.size((padded > 3 ? 40 : 110) / up)};
    const Resampling x = with_random_padding({up, 2}, sizes[3], 6 * up + 11, draw);
    const Resampling y = with_random_padding({up, 2}, sizes[2], 6 * up + 11, draw);
    const FilteredLreluParams params{up, 2, x.pad_before, x.pad_after, y.pad_before, y.pad_after, false, 1, 0.2, 2};
    const Example example(sizes, {6 * int64_t{up}}, draw.one_in(3) ? Sizes{12, 12} : Sizes{12}, params, rounding());
    // Powers of two change no rounding. The spare channels of x hold NaN.
    Tensor before({1, channels}), after({1, channels}), given = example.x, expected = example.y;
    for (int channel = 0; channel < channels; ++channel) {
      before[channel] = draw.one_of({0.5, -2.0});
      after[channel] = draw.one_of({1.0, -0.5});
    }
    for (int64_t index = 0; index < given.count(); ++index) given[index] /= before[index * channels / given.count()];
    for (int64_t index = 0; index < expected.count(); ++index)
      expected[index] *= after[index * channels / expected.count()];
    given.sizes[1] = expected.sizes[1] = padded;
    given.values.resize(element_count(given.sizes), NAN);
    expected.values.resize(element_count(expected.sizes), 0);
    const Operand up_filter = input(example.up_filter, DType::f32),
                  down_filter = input(example.down_filter, DType::f32);
    const Operand input_scale = input(before), output_scale = input(after), result = output(expected.sizes);
    run(filtered_lrelu_scaled, input(given), FilteredLreluFilters{up_filter, down_filter}, input(example.bias),
        FilteredLreluScales{input_scale, output_scale}, params, result);
    EXPECT_TRUE(is_within(result, {expected, Tensor(expected.sizes)}));
  });
}

TEST_P(FilteredLrelu, NamesTheWrongArgument) {
  const Operand x = output({1, 2, 4, 4}), y = output({1, 2, 4, 4}), taps = output({5});
  const auto with = [&](auto FilteredLreluParams::* member, auto value) {
    FilteredLreluParams params;
    params.*member = value;
    return filtered_lrelu(x, {}, {}, params, y, {}, {});
  };
  EXPECT_TRUE(is_rejected(with(&FilteredLreluParams::gain, 0), "gain must be finite and above 0, got 0"));
  EXPECT_TRUE(is_rejected(with(&FilteredLreluParams::slope, -1), "slope must be finite and at least 0, got -1"));
  EXPECT_TRUE(is_rejected(with(&FilteredLreluParams::clamp, -1), "clamp must be at least 0, got -1"));
  EXPECT_TRUE(is_rejected(with(&FilteredLreluParams::down, 0), "down must be between 1 and"));
  EXPECT_TRUE(is_rejected(with(&FilteredLreluParams::up, 2), "y must have shape [1, 2, 8, 8], got [1, 2, 4, 4]"));
  EXPECT_TRUE(is_rejected(filtered_lrelu(x, {{}, taps}, {}, {}, y, {}, {}), "the down filter's 5 taps, got 4"));
  EXPECT_TRUE(is_rejected(filtered_lrelu(x, {}, taps, {}, y, {}, {}), "bias must have shape [2], got [5]"));
  EXPECT_TRUE(is_rejected(filtered_lrelu(x, {}, {}, {}, y, output({3}, DType::u8), {}), "pieces must have shape"));
  EXPECT_TRUE(is_rejected(filtered_lrelu_backward(y, {}, {}, {}, x, {}, {}), "pieces"));
}

FATOPS_TEST_EVERY_DTYPE(FilteredLrelu);

}  // namespace
}  // namespace fatops::tests
