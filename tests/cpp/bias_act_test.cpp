#include <algorithm>
#include <cmath>

#include "fixture.h"

namespace fatops::tests {
namespace {

struct Curve {
  double value;
  double slope;
  double bend;  // The second derivative.
};

Curve activate(const BiasActParams& params, double t) {
  constexpr double kSeluScale = 1.0507009873554805;
  constexpr double kSeluCurve = kSeluScale * 1.6732632423543772;
  const double e = std::exp(t);
  const double h = std::tanh(t);
  const double s = 1 / (1 + std::exp(-t));
  const double bell = s * (1 - s);
  switch (params.activation) {
    case Activation::linear: return {t, 1, 0};
    case Activation::relu: return t > 0 ? Curve{t, 1, 0} : Curve{std::isnan(t) ? t : 0, 0, 0};
    case Activation::lrelu: return t > 0 ? Curve{t, 1, 0} : Curve{params.alpha * t, params.alpha, 0};
    case Activation::tanh: return {h, 1 - h * h, -2 * h * (1 - h * h)};
    case Activation::sigmoid: return {s, bell, bell * (1 - 2 * s)};
    case Activation::elu: return t > 0 ? Curve{t, 1, 0} : Curve{e - 1, e, e};
    case Activation::selu:
      return t > 0 ? Curve{kSeluScale * t, kSeluScale, 0} : Curve{kSeluCurve * (e - 1), kSeluCurve * e, kSeluCurve * e};
    case Activation::softplus: return {std::log1p(e), s, bell};
    default: return {t * s, s + t * bell, bell * (2 + t * (1 - 2 * s))};
  }
}

// Random operands with the reference's results.
struct Example {
  Tensor x, bias, grad_y;
  Tensor y, grad_x, grad_bias, second_x, second_bias;

  Example(const Sizes& sizes, const BiasActParams& params, bool finite = true)
      : x(random_tensor(sizes, 1)), bias(random_tensor({sizes[params.axis]}, 2)), grad_y(random_tensor(sizes, 3)) {
    if (!finite) {
      put_non_finite(x, 4);
      put_non_finite(grad_y, 5);
    }
    y = grad_x = second_x = Tensor(sizes);
    grad_bias = second_bias = Tensor(bias.sizes);
    const int64_t inner = Tensor(Sizes(sizes.begin() + params.axis + 1, sizes.end())).count();
    for (int64_t index = 0; index < x.count(); ++index) {
      const int64_t channel = index / inner % bias.count();
      const Curve curve = activate(params, x[index] + bias[channel]);
      y[index] = std::clamp(params.gain * curve.value, -params.clamp, params.clamp);
      // Where a derivative is 0 by definition, the result does not depend on the gradient.
      const bool is_cut = std::abs(params.gain * curve.value) > params.clamp;
      const bool is_flat = is_cut || (params.activation == Activation::relu && curve.slope == 0);
      const bool is_straight = is_cut || params.activation <= Activation::lrelu;
      grad_bias[channel] += grad_x[index] = is_flat ? 0 : params.gain * grad_y[index] * curve.slope;
      second_bias[channel] += second_x[index] = is_straight ? 0 : params.gain * grad_y[index] * curve.bend;
    }
  }
};

// No input lands within rounding of this clamp, where the gradient jumps.
constexpr BiasActParams kClampedLrelu{Activation::lrelu, 1, 0.2, 1.5, 1.3};

class BiasAct : public TargetTest {
 protected:
  void expect_matches_reference(const Sizes& sizes, const BiasActParams& params, bool finite = true) {
    const Example example(sizes, params, finite);
    const Operand x = input(example.x), bias = input(example.bias), grad_y = input(example.grad_y);
    const Operand y = output(sizes), grad_x = output(sizes), grad_bias = output(example.bias.sizes);
    run(bias_act, x, bias, params, y, View{});
    EXPECT_TRUE(is_close(y, example.y));

    const BiasActSaved saved{x, bias, {}};
    run(bias_act_backward, grad_y, saved, params, grad_x, grad_bias);
    EXPECT_TRUE(is_close(grad_x, example.grad_x));
    EXPECT_TRUE(is_close(grad_bias, example.grad_bias));

    run(bias_act_second_backward, grad_y, saved, params, grad_x, grad_bias);
    EXPECT_TRUE(is_close(grad_x, example.second_x));
    EXPECT_TRUE(is_close(grad_bias, example.second_bias));
  }
};

TEST_P(BiasAct, EveryActivationMatchesWithTwoDerivatives) {
  for (int activation = 0; activation <= static_cast<int>(Activation::swish); ++activation) {
    for (const double clamp : {kNoClamp, 1.3}) {
      SCOPED_TRACE(testing::Message() << "activation " << activation << ", clamp " << clamp);
      expect_matches_reference({2, 5, 7, 9}, {static_cast<Activation>(activation), 1, 0.2, 1.5, clamp});
    }
  }
}

TEST_P(BiasAct, NanAndInfinityReachOnlyWhatDependsOnThem) {
  for (int activation = 0; activation <= static_cast<int>(Activation::swish); ++activation) {
    for (const double clamp : {kNoClamp, 1.3}) {
      SCOPED_TRACE(testing::Message() << "activation " << activation << ", clamp " << clamp);
      // In both, packs hold elements of two channels.
      for (const Sizes& sizes : {Sizes{2, 15, 3}, Sizes{1, 9, 259}})
        expect_matches_reference(sizes, {static_cast<Activation>(activation), 1, 0.2, 1.5, clamp}, false);
    }
  }
}

TEST_P(BiasAct, BiasRunsAlongAnyAxis) {
  for (const Sizes& sizes : {Sizes{1}, Sizes{37, 64}, Sizes{3, 1, 5}, Sizes{2, 8, 64, 48}}) {
    BiasActParams params = kClampedLrelu;
    for (params.axis = 0; params.axis < static_cast<int>(sizes.size()); ++params.axis) {
      SCOPED_TRACE(testing::PrintToString(sizes) + ", axis " + std::to_string(params.axis));
      expect_matches_reference(sizes, params);
    }
  }
}

// A GPU's thread keeps its bias from pack to pack within a long run, and where the channels repeat at its step.
TEST_P(BiasAct, BiasChangesBetweenAThreadsPacks) {
  for (const Sizes& sizes : {Sizes{2, 3, 1029}, Sizes{2, 3, 517}, Sizes{70, 4, 16}, Sizes{190, 24}, Sizes{3, 2048}}) {
    SCOPED_TRACE(testing::PrintToString(sizes));
    expect_matches_reference(sizes, kClampedLrelu);
  }
}

TEST_P(BiasAct, PiecesStandInForTheInput) {
  for (const Sizes& sizes : {Sizes{2, 5, 7, 9}, Sizes{2, 8, 64, 48}, Sizes{37, 64}}) {
    const Example example(sizes, kClampedLrelu);
    const Operand y = output(sizes), grad_x = output(sizes), grad_bias = output(example.bias.sizes);
    const Operand pieces = output({bias_act_piece_bytes(example.x.count())}, DType::u8);
    run(bias_act, input(example.x), input(example.bias), kClampedLrelu, y, pieces);
    run(bias_act_backward, input(example.grad_y), BiasActSaved{{}, {}, pieces}, kClampedLrelu, grad_x, grad_bias);
    EXPECT_TRUE(is_close(y, example.y));
    EXPECT_TRUE(is_close(grad_x, example.grad_x));
    EXPECT_TRUE(is_close(grad_bias, example.grad_bias));
  }
}

TEST_P(BiasAct, TakesStridedViewsAndABiasOfAnotherDtype) {
  const Example example({2, 5, 7, 9}, kClampedLrelu);
  const Operand x = input(reversed_axes(example.x)), bias = to_array(example.bias, DType::f64, device());
  const Operand y = output(example.y.sizes), reversed_y = output({9, 7, 5, 2});
  run(bias_act, reversed_axes(x), bias, kClampedLrelu, y, View{});
  run(bias_act, input(example.x), bias, kClampedLrelu, reversed_axes(reversed_y), View{});
  EXPECT_TRUE(is_close(y, example.y));
  EXPECT_TRUE(is_close(reversed_y, reversed_axes(example.y)));
}

TEST_P(BiasAct, ReadsZeroAndNegativeStridesAndKeepsTheOutputsGaps) {
  const Operand row = input({{3}, {1, 2, 3}}), y = input({{2, 4}, {9, 9, 9, 9, 9, 9, 9, 9}});
  const View x{static_cast<char*>(row.view().data) + 2 * size_of(dtype()), dtype(), device(), 2, {2, 3}, {0, -1}};
  const View three_columns{y.view().data, dtype(), device(), 2, {2, 3}, {4, 1}};
  run(bias_act, x, View{}, BiasActParams{}, three_columns, View{});
  EXPECT_TRUE(is_close(y, {{2, 4}, {3, 2, 1, 9, 3, 2, 1, 9}}));
}

TEST_P(BiasAct, NanPassesThroughTheClamp) {
  const Operand y = input({{2}, {0, 0}});
  run(bias_act, input({{2}, {NAN, 4}}), View{}, BiasActParams{Activation::relu, 0, 0, 1, 2}, y, View{});
  EXPECT_TRUE(std::isnan(to_tensor(y)[0]));
  EXPECT_EQ(to_tensor(y)[1], 2);
}

TEST_P(BiasAct, AnEmptyBatchHasAZeroBiasGradient) { expect_matches_reference({0, 3, 4}, kClampedLrelu); }

TEST_P(BiasAct, MatchesOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    Sizes sizes;
    for (int rank = draw.between(1, 5), room = 20000; rank > 0; --rank) {
      sizes.push_back(draw.size(rank == 1 ? room : std::min(room, 40)));
      room /= static_cast<int>(sizes.back());
    }
    const BiasActParams params{static_cast<Activation>(draw.between(0, static_cast<int>(Activation::swish))),
                               draw.between(0, static_cast<int>(sizes.size()) - 1), draw.one_of({0.0, 0.2, 1.5}),
                               draw.one_of({1.0, 1.5, -0.75}), draw.one_of({kNoClamp, 1.3})};
    SCOPED_TRACE(testing::PrintToString(sizes) + ", axis " + std::to_string(params.axis));
    expect_matches_reference(sizes, params);
  });
}

TEST_P(BiasAct, NamesTheWrongArgument) {
  const Operand x = output({2, 3}), y = output({2, 3});
  EXPECT_TRUE(is_rejected(bias_act(x, output({4}), {}, y, {}, {}), "bias must have shape [3], got [4]"));
  EXPECT_TRUE(is_rejected(bias_act(x, {}, {}, output({3, 2}), {}, {}), "y must have shape [2, 3], got [3, 2]"));
  EXPECT_TRUE(
      is_rejected(bias_act(x, output({3}), {Activation::relu, 2}, y, {}, {}), "axis must be between 0 and 1, got 2"));
  EXPECT_TRUE(
      is_rejected(bias_act(x, {}, {Activation::relu, 1, 0, 1, -1}, y, {}, {}), "clamp must be at least 0, got -1"));
  EXPECT_TRUE(is_rejected(bias_act(x, {}, {Activation::tanh}, y, output({2}, DType::u8), {}), "pieces must be absent"));
  EXPECT_TRUE(is_rejected(bias_act_backward(x, {}, {Activation::relu}, y, {}, {}), "saved must hold x or pieces"));
}

FATOPS_TEST_EVERY_DTYPE(BiasAct);

}  // namespace
}  // namespace fatops::tests
