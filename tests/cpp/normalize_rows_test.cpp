#include <cmath>

#include "fixture.h"

namespace fatops::tests {
namespace {

class NormalizeRows : public TargetTest {
 protected:
  static DType sum_dtype() { return dtype() == DType::f64 ? DType::f64 : DType::f32; }

  // Long enough for several slabs in one trial of three.
  static Sizes draw_shape(Draw& draw) {
    const int64_t channels = draw.one_of({1, 8}) * int64_t{draw.size(draw.one_in(3) ? 40 : 10)};
    return {draw.one_in(3) && channels <= 48 ? 1000 + draw.size(1500) : draw.size(200) - 1, channels};
  }
};

struct Moments {
  Tensor mean, variance;
};

Moments moments_of(const Tensor& features) {
  const int64_t channels = features.sizes[1];
  const auto rows = static_cast<double>(features.sizes[0]);
  Moments moments{Tensor({channels}), Tensor({channels})};
  for (int64_t index = 0; index < features.count(); ++index) moments.mean[index % channels] += features[index] / rows;
  for (int64_t index = 0; index < features.count(); ++index)
    moments.variance[index % channels] += std::pow(features[index] - moments.mean[index % channels], 2) / rows;
  return moments;
}

// A layer with random parameters, in fp64.
struct Reference {
  static constexpr double kEpsilon = 0.25, kSlope = 0.125;

  Reference(const Sizes& shape, Draw& draw)
      : channels(shape[1]),
        features(random_tensor(shape, 1)),
        weight(random_tensor({channels}, 2)),
        bias(random_tensor({channels}, 3)),
        has_residual(draw.one_in(2)),
        residual(has_residual ? random_tensor(shape, 4) : Tensor(shape)),
        activation(draw.one_of({Activation::linear, Activation::relu, Activation::lrelu})),
        moments(moments_of(features)) {}

  double deviation(int64_t index) const { return std::sqrt(moments.variance[index % channels] + kEpsilon); }
  double standard(int64_t index) const { return (features[index] - moments.mean[index % channels]) / deviation(index); }
  double slope_at(double input) const {
    return input > 0 || activation == Activation::linear ? 1 : activation == Activation::relu ? 0 : kSlope;
  }

  Tensor output() const {
    Tensor result = features;
    for (int64_t index = 0; index < result.count(); ++index) {
      const double input = standard(index) * weight[index % channels] + bias[index % channels] + residual[index];
      result[index] = input * slope_at(input);
    }
    return result;
  }

  int64_t channels;
  Tensor features, weight, bias;
  bool has_residual;
  Tensor residual;
  Activation activation;
  Moments moments;
};

TEST_P(NormalizeRows, MatchesOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    const int64_t rows = draw.size(300) - 1, channels = draw.one_of({1, 8}) * int64_t{draw.size(20)};
    const bool is_affine = draw.one_in(2);
    const Tensor features = random_tensor({rows, channels}, 1), mean = random_tensor({channels}, 2);
    const Tensor weight = random_tensor({channels}, 3), bias = random_tensor({channels}, 4);
    Tensor variance = random_tensor({channels}, 5), expected = features;
    for (double& value : variance.values) value = std::abs(value);
    for (int64_t index = 0; index < expected.count(); ++index) {
      const int64_t channel = index % channels;
      expected[index] = (features[index] - mean[channel]) / std::sqrt(variance[channel] + 0.25);
      if (is_affine) expected[index] = expected[index] * weight[channel] + bias[channel];
    }
    const Operand means = input(mean, DType::f32), variances = input(variance), weights = input(weight, DType::f64);
    const Operand biases = input(bias), result = output({rows, channels});
    run(normalize_rows, input(features),
        is_affine ? ChannelStatistics{means, variances, weights, biases, 0.25}
                  : ChannelStatistics{means, variances, {}, {}, 0.25},
        result);
    EXPECT_TRUE(is_close(result, expected));
    if (!is_affine) return;

    const Operand statistics = output({4, channels}, sum_dtype()), batches = to_array({{1}, {6}}, DType::i64, device());
    const Operand frozen = draw.one_in(2) ? output({rows, channels}) : Operand{};
    run(batch_norm_rows, input(features), BatchNormLayer{weights, biases, means, variances, batches, 0.5, 0.25, true},
        NormEpilogue{}, statistics, frozen);
    EXPECT_TRUE(!frozen.view().present() || is_close(frozen, expected));
    EXPECT_TRUE(is_close(means, mean));
    EXPECT_EQ(to_tensor(batches)[0], 6);
    run(normalize_rows, input(features), unpack_statistics(statistics, 0.25), result);
    EXPECT_TRUE(is_close(result, expected));
  });
}

TEST_P(NormalizeRows, TrainsOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    const Sizes shape = draw_shape(draw);
    const Reference layer(shape, draw);
    const int64_t channels = shape[1];
    const Tensor before = random_tensor({channels}, 5);
    const Operand means(to_array(before, sum_dtype(), device()), Layout::scattered, draw);
    const Operand variances = to_array(before, dtype(), device()), batches = to_array({{1}, {6}}, DType::i64, device());
    const Operand features = input(layer.features), residual = layer.has_residual ? input(layer.residual) : Operand{};
    const Operand weight = input(layer.weight, DType::f32), bias = input(layer.bias);
    const NormEpilogue epilogue{residual, layer.activation, Reference::kSlope};
    const Operand statistics = output({4, channels}, sum_dtype()), result = output(shape);
    run(batch_norm_rows, features, BatchNormLayer{weight, bias, means, variances, batches, 0.25, Reference::kEpsilon},
        epilogue, statistics, result);
    EXPECT_TRUE(is_close(result, layer.output()));

    Tensor mean = before, variance = before;
    const auto rows = static_cast<double>(shape[0]);
    for (int64_t channel = 0; channel < channels && rows > 0; ++channel) {
      mean[channel] += (layer.moments.mean[channel] - mean[channel]) / 4;
      variance[channel] += (layer.moments.variance[channel] * rows / std::max(rows - 1, 1.0) - variance[channel]) / 4;
    }
    EXPECT_TRUE(is_close(means, mean));
    EXPECT_TRUE(is_close(variances, variance));
    EXPECT_EQ(to_tensor(batches)[0], 7);

    const Operand alone = output({4, channels}, sum_dtype()), later = output(shape);
    run(batch_norm_rows, features, BatchNormLayer{weight, bias}, NormEpilogue{}, alone, View{});
    run(normalize_rows_fused, features, unpack_statistics(alone, Reference::kEpsilon), epilogue, later);
    EXPECT_EQ(bytes_of(later.dense()), bytes_of(result.dense()));
  });
}

TEST_P(NormalizeRows, GradientsMatchOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    const Sizes shape = draw_shape(draw);
    const Reference layer(shape, draw);
    const int64_t channels = shape[1];
    const bool from_batch = !draw.one_in(4);
    const Operand features = input(layer.features), residual = layer.has_residual ? input(layer.residual) : Operand{};
    const Operand weight = input(layer.weight), bias = input(layer.bias);
    const Operand statistics = output({4, channels}, sum_dtype()), result = output(shape);
    run(batch_norm_rows, features, BatchNormLayer{weight, bias, {}, {}, {}, 0, Reference::kEpsilon},
        NormEpilogue{residual, layer.activation, Reference::kSlope}, statistics, result);

    // The slopes are those at the rounded results, which may lie across 0 from the exact ones.
    const Tensor grad_output = random_tensor(shape, 6), rounded = to_tensor(result);
    Tensor inner = grad_output, sums({channels}), products({channels}), magnitudes({channels});
    for (int64_t index = 0; index < inner.count(); ++index) {
      inner[index] *= layer.slope_at(rounded[index]);
      sums[index % channels] += inner[index];
      products[index % channels] += inner[index] * layer.standard(index);
      magnitudes[index % channels] += std::abs(inner[index]) * (1 + std::abs(layer.standard(index)));
    }
    Tensor expected = inner;
    for (int64_t index = 0; index < expected.count(); ++index) {
      const int64_t channel = index % channels;
      if (from_batch)
        expected[index] -= (sums[channel] + products[channel] * layer.standard(index)) / static_cast<double>(shape[0]);
      expected[index] *= layer.weight[channel] / layer.deviation(index);
    }

    const Operand grad_features = draw.one_in(5) ? Operand{} : output(shape);
    const Operand grad_residual = layer.has_residual && !draw.one_in(4) ? output(shape) : Operand{};
    const Operand grad_weight = output({channels}, sum_dtype()), grad_bias = output({channels});
    run(batch_norm_rows_backward, input(grad_output),
        BatchNormSaved{features, unpack_statistics(statistics, Reference::kEpsilon), !from_batch, layer.activation,
                       Reference::kSlope, layer.has_residual ? result.view() : View{}},
        BatchNormGradients{grad_features, grad_weight, grad_bias, grad_residual});
    EXPECT_TRUE(!grad_features.view().present() || is_close(grad_features, expected));
    EXPECT_TRUE(!grad_residual.view().present() || is_close(grad_residual, inner));
    // Such a sum cancels, so its error follows the size of its terms.
    const Tensor got = to_tensor(grad_weight);
    const double rounding = dtype() == DType::f64 ? 1e-15 : 5e-7;
    for (int64_t channel = 0; channel < channels; ++channel)
      EXPECT_NEAR(got[channel], products[channel], rounding * magnitudes[channel]);
    EXPECT_TRUE(is_close(grad_bias, sums));
  });
}

TEST_P(NormalizeRows, ALargeMeanOrAnOutlierCostsNoAccuracy) {
  Tensor features({3000, 8});
  for (int64_t index = 0; index < features.count(); ++index) features[index] = 128 + (index / 8 % 7 == 0 ? 1 : 0);
  features[0] = features[features.count() - 8] = -8192;
  const Operand statistics = output({4, 8}, sum_dtype());
  run(batch_norm_rows, input(features), BatchNormLayer{}, NormEpilogue{}, statistics, View{});
  const Tensor got = to_tensor(statistics), variance = moments_of(features).variance;
  for (int channel = 0; channel < 8; ++channel) EXPECT_NEAR(got[8 + channel] / variance[channel], 1, 2e-5);
}

TEST_P(NormalizeRows, NamesTheWrongArgument) {
  const Operand rows = output({2, 4}), four = output({4}), five = output({5});
  EXPECT_TRUE(is_rejected(normalize_rows(rows, {four, five}, rows, {}), "variance must have shape [4], got [5]"));
  EXPECT_TRUE(is_rejected(normalize_rows(rows, {four, four, {}, {}, -1}, rows, {}), "epsilon must be at least 0"));
  EXPECT_TRUE(is_rejected(normalize_rows(rows, {four, four}, four, {}), "output must have shape [2, 4], got [4]"));
  EXPECT_TRUE(is_rejected(normalize_rows_fused(rows, {four, four}, {four}, rows, {}), "residual must have shape"));
  EXPECT_TRUE(is_rejected(normalize_rows_fused(rows, {four, four}, {{}, Activation::tanh}, rows, {}),
                          "activation must be linear, relu or lrelu"));
  const Operand statistics = output({4, 4}, sum_dtype()), counts = output({2}, DType::i64);
  EXPECT_TRUE(is_rejected(batch_norm_rows(rows, {{}, {}, five}, {}, statistics, rows, {}), "running_mean must have"));
  EXPECT_TRUE(is_rejected(batch_norm_rows(rows, {{}, {}, four, {}, {}, 0, 0, true}, {}, statistics, rows, {}),
                          "running_variance must"));
  EXPECT_TRUE(is_rejected(batch_norm_rows(rows, {{}, {}, {}, {}, counts}, {}, statistics, rows, {}),
                          "batches must have one element, got shape [2]"));
  EXPECT_TRUE(
      is_rejected(batch_norm_rows_backward(rows, {rows, {four, four}, false, Activation::relu}, {{}, {}, {}, rows}, {}),
                  "output must be given"));
}

FATOPS_TEST_EVERY_DTYPE(NormalizeRows);

}  // namespace
}  // namespace fatops::tests
