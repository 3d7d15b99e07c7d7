#include <cmath>

#include "fixture.h"

namespace fatops::tests {
namespace {

class NormalizeRows : public TargetTest {};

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
  });
}

TEST_P(NormalizeRows, NamesTheWrongArgument) {
  const Operand rows = output({2, 4}), four = output({4}), five = output({5});
  EXPECT_TRUE(is_rejected(normalize_rows(rows, {four, five}, rows, {}), "variance must have shape [4], got [5]"));
  EXPECT_TRUE(is_rejected(normalize_rows(rows, {four, four, {}, {}, -1}, rows, {}), "epsilon must be at least 0"));
  EXPECT_TRUE(is_rejected(normalize_rows(rows, {four, four}, four, {}), "output must have shape [2, 4], got [4]"));
}

FATOPS_TEST_EVERY_DTYPE(NormalizeRows);

}  // namespace
}  // namespace fatops::tests
