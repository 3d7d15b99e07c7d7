#include <algorithm>
#include <cmath>

#include "fixture.h"
#include "resampling.h"

namespace fatops::tests {
namespace {

// The pass between two convolutions and its gradients, straight from the formula.
struct Example {
  int64_t batch, channels, area, colours;
  Tensor scale, noise, bias, next_scale, rgb_weight, rgb_styles, grad_y, grad_rgb;
  Tensor y, rgb, grad_x, grad_noise, sums;

  // Every product is a multiple of 2^-14, so with a gain of 2 nothing is rounded across a kink unless `x` is blurred.
  Example(const Tensor& x, int64_t colour_count, const ModulatedActivationParams& params)
      : batch(x.sizes[0]),
        channels(x.sizes[1]),
        area(x.sizes[2] * x.sizes[3]),
        colours(colour_count),
        scale(random_tensor({batch, channels}, 2)),
        noise(random_tensor({batch, 1, x.sizes[2], x.sizes[3]}, 3)),
        bias(random_tensor({channels}, 4)),
        next_scale(random_tensor({batch, channels}, 5)),
        rgb_weight(random_tensor({colours, channels}, 6)),
        rgb_styles(random_tensor({batch, channels}, 7)),
        grad_y(random_tensor(x.sizes, 8)),
        grad_rgb(random_tensor({batch, colours, x.sizes[2], x.sizes[3]}, 9)),
        y(x.sizes),
        rgb(grad_rgb.sizes),
        grad_x(x.sizes),
        grad_noise(noise.sizes),
        sums({batch, 3 + colours, channels}) {
    for (int64_t index = 0; index < x.count(); ++index) add_element(index, x[index], params);
  }

  void add_element(int64_t index, double x, const ModulatedActivationParams& params) {
    const int64_t plane = index / area, image = plane / channels, channel = plane % channels, pixel = index % area;
    const auto sum = [&](int64_t row) -> double& { return sums[(image * (3 + colours) + row) * channels + channel]; };
    const double t = x * scale[plane] + noise[image * area + pixel] + bias[channel];
    const double slope = params.gain * (t > 0 ? 1 : params.slope);
    const double value = std::clamp(t * slope, -params.clamp, params.clamp);
    y[index] = value * next_scale[plane];
    double grad = grad_y[index] * next_scale[plane];
    for (int64_t colour = 0; colour < colours; ++colour) {
      const int64_t own = (image * colours + colour) * area + pixel;
      const double weight = rgb_weight[colour * channels + channel] * rgb_styles[plane];
      rgb[own] += value * weight;
      grad += grad_rgb[own] * weight;
      sum(3 + colour) += grad_rgb[own] * value;
    }
    grad *= std::abs(t * slope) > params.clamp ? 0 : slope;
    grad_x[index] = grad * scale[plane];
    grad_noise[image * area + pixel] += grad;
    sum(0) += grad * x;
    sum(1) += grad;
    sum(2) += grad_y[index] * value;
  }
};

class ModulatedConv2d : public TargetTest {
 protected:
  static DType real() { return dtype() == DType::f64 ? DType::f64 : DType::f32; }

  static Sizes random_sizes(Draw& draw) {
    const int64_t channels = draw.one_of({draw.size(9), 8 * draw.size(5), 8 * draw.size(5), 264});
    return {draw.between(1, 2), channels, draw.size(channels > 40 ? 3 : 12), draw.size(channels > 40 ? 5 : 20)};
  }

  // Keeps the operands alive.
  View held(const Tensor& tensor) { return held_.emplace_back(input(tensor, real())); }

  ModulatedActivationOperands operands_of(const Example& example) {
    ModulatedActivationOperands operands;
    operands.scale = held(example.scale);
    operands.noise = held(example.noise);
    operands.bias = held(example.bias);
    operands.next_scale = held(example.next_scale);
    operands.rgb_weight = held(example.rgb_weight);
    operands.rgb_styles = held(example.rgb_styles);
    return operands;
  }

 private:
  std::vector<Operand> held_;
};

TEST_P(ModulatedConv2d, TheFactorsMultiplyToTheModulatedWeight) {
  for_each_trial({}, [&](Draw& draw) {
    const int64_t batch = draw.size(10), outputs = draw.size(5), inputs = draw.size(70), taps = draw.one_of({1, 9, 12});
    const Sizes sizes{outputs, inputs, taps == 1 ? 1 : 3, taps == 1 ? 1 : taps / 3};
    const Tensor weight = random_tensor(sizes, 1), styles = random_tensor({batch, inputs}, 2);
    const ModulateWeightParams params{!draw.one_in(3), 0.25, draw.one_in(2)};
    const int64_t padded = inputs + draw.between(0, 2);
    const Operand shared = output({outputs + 1, padded, sizes[2], sizes[3]});
    const Operand input_scale = output({batch, inputs}, real()), output_scale = output({batch, outputs}, real());
    run(modulate_weight, input(weight), input(styles), input(Tensor({}, {0.5})), params,
        ModulatedWeight{shared, input_scale, output_scale});

    const Tensor found = to_tensor(shared), before = to_tensor(input_scale), after = to_tensor(output_scale);
    for (const double value : before.values) ASSERT_LE(std::abs(value), 1);
    const int64_t size = inputs * taps;
    for (int64_t row = 0; row < batch * outputs; ++row) {
      const int64_t image = row / outputs, own = row % outputs;
      const auto modulated = [&](int64_t index) {
        return weight[own * size + index] * styles[image * inputs + index / taps];
      };
      double energy = params.epsilon;
      for (int64_t index = 0; index < size; ++index) energy += modulated(index) * modulated(index);
      for (int64_t index = 0; index < size; ++index) {
        const int64_t channel = index / taps, tap = params.flip ? taps - 1 - index % taps : index % taps;
        const double expected = 0.5 * modulated(index) / (params.demodulate ? std::sqrt(energy) : 1);
        ASSERT_NEAR(found[(own * padded + channel) * taps + tap] * before[image * inputs + channel] * after[row],
                    expected,
                    std::abs(expected) * (size_of(dtype()) == 2   ? 0x1p-8
                                          : dtype() == DType::f32 ? 1e-5
                                                                  : 1e-13));
      }
    }
    EXPECT_EQ(std::count(found.values.begin(), found.values.end(), 0.0), found.count() - weight.count());
  });
}

TEST_P(ModulatedConv2d, ThePassAndItsGradientsMatchOnRandomProblems) {
  for_each_trial({"modulated_pixels"}, [&](Draw& draw) {
    const Tensor x = random_tensor(random_sizes(draw), 1);
    const ModulatedActivationParams params{0, 0, 0, 0, 1, 0.25, 2, draw.one_of({kNoClamp, 3.3})};
    const Example example(x, draw.one_of({0, 1, 3, 3}), params);
    const ModulatedActivationOperands operands = operands_of(example);
    const bool has_rgb = example.colours > 0;
    const Operand y = output(x.sizes), rgb = has_rgb ? output(example.rgb.sizes, real()) : Operand{};
    run(modulated_activation, input(x), operands, params, y, rgb);
    EXPECT_TRUE(is_close(y, example.y));
    EXPECT_TRUE(!has_rgb || is_close(rgb, example.rgb));

    const Operand grad_x = output(x.sizes), grad_noise = output(example.noise.sizes, real()),
                  sums = output(example.sums.sizes, real());
    run(modulated_activation_backward, input(x), operands, params, input(example.grad_y),
        has_rgb ? held(example.grad_rgb) : View{}, ModulatedActivationGradients{grad_x, grad_noise, sums});
    EXPECT_TRUE(is_close(grad_x, example.grad_x));
    EXPECT_TRUE(is_close(grad_noise, example.grad_noise));
    EXPECT_TRUE(is_close(sums, example.sums));
  });
}

TEST_P(ModulatedConv2d, TheBlurMatchesOnRandomProblems) {
  for_each_trial({"modulated_blur"}, [&](Draw& draw) {
    const Tensor x = random_tensor(random_sizes(draw), 1);
    const Tensor taps = draw.one_in(2) ? random_tensor({4, 4}, 2)
                                       : Tensor({4, 4}, {1, 3, 2, 1, 3, 9, 6, 3, -1, -3, -2, -1, 2, 6, 4, 2});
    const Resampling across = with_random_padding({}, x.sizes[3], 4, draw),
                     down = with_random_padding({}, x.sizes[2], 4, draw);
    const ModulatedActivationParams params{
        across.pad_before, across.pad_after, down.pad_before, down.pad_after, 0.125, 0.2, 1.5, 4};
    const Example example(PlainResampler(x.sizes, taps, {across, down, false, 0.125}).apply(x), 0, params);
    ModulatedActivationOperands operands = operands_of(example);
    operands.blur = held(taps);
    const Operand y = output(example.y.sizes);
    run(modulated_activation, input(x), operands, params, y, View{});
    EXPECT_TRUE(is_close(y, example.y));
  });
}

TEST_P(ModulatedConv2d, ScalesPlanesOfAnyLayout) {
  for_each_trial({}, [&](Draw& draw) {
    Tensor x = random_tensor({2, draw.size(80), draw.size(3), draw.size(50)}, 1);
    const Tensor scale = random_tensor({2, x.sizes[1]}, 2);
    ModulatedActivationOperands operands;
    operands.scale = held(scale);
    const Operand y = output(x.sizes);
    run(modulated_activation, input(x), operands, ModulatedActivationParams{}, y, View{});
    for (int64_t index = 0; index < x.count(); ++index) x[index] *= scale[index / (x.sizes[2] * x.sizes[3])];
    EXPECT_TRUE(is_close(y, x));
  });
}

TEST_P(ModulatedConv2d, ChangesTheLayoutAndTheNumberOfChannels) {
  for_each_trial({}, [&](Draw& draw) {
    const Tensor x = random_tensor({2, draw.size(80), draw.size(3), draw.size(50)}, 1);
    Tensor expected({2, draw.one_in(3) ? x.sizes[1] : draw.size(80), x.sizes[2], x.sizes[3]});
    for (int64_t image = 0; image < 2; ++image) {
      std::copy_n(x.values.begin() + image * x.count() / 2, std::min(x.count(), expected.count()) / 2,
                  expected.values.begin() + image * expected.count() / 2);
    }
    const Operand y = output(expected.sizes);
    run(change_layout, input(x), y);
    EXPECT_TRUE(is_close(y, expected));
  });
}

TEST_P(ModulatedConv2d, NamesTheWrongArgument) {
  const Operand x = output({1, 2, 4, 4}), square = output({4, 4}), scale = output({1, 2});
  const auto with = [&](View ModulatedActivationOperands::* member, const View& rgb = {}) {
    ModulatedActivationOperands operands;
    operands.*member = square;
    return modulated_activation(x, operands, {}, x, rgb, {});
  };
  EXPECT_TRUE(is_rejected(with(&ModulatedActivationOperands::scale), "scale must have shape [1, 2], got [4, 4]"));
  EXPECT_TRUE(
      is_rejected(with(&ModulatedActivationOperands::blur), "y must have shape [1, 2, 1, 1], got [1, 2, 4, 4]"));
  EXPECT_TRUE(is_rejected(with(&ModulatedActivationOperands::noise, x), "rgb_weight"));
  EXPECT_TRUE(is_rejected(modulated_activation(x, {}, {1}, x, {}, {}), "padding must be 0 without a blur, got 1"));
  EXPECT_TRUE(is_rejected(modulate_weight(x, scale, {}, {}, {output({1, 1, 4, 4}), scale, scale}, {}),
                          "shared_weight must be at least as large"));
}

FATOPS_TEST_EVERY_DTYPE(ModulatedConv2d);

}  // namespace
}  // namespace fatops::tests
