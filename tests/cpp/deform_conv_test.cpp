#include <cmath>

#include "fixture.h"

namespace fatops::tests {
namespace {

struct Layer {
  Sizes input;
  int64_t outputs;
  int64_t groups = 1;
  int64_t offset_groups = 1;
  int64_t kernel[2] = {3, 3};
  DeformConvParams params{{1, 1}, {1, 1}, {1, 1}};
  bool is_modulated = true;  // With a mask and a bias.
};

// Multiples of `step` up to `most` either way.
Tensor coarse_tensor(const Sizes& sizes, unsigned seed, double step, double most) {
  Tensor tensor = random_tensor(sizes, seed, -1, 1);
  for (double& value : tensor.values) value = std::round(value * most / step) * step;
  return tensor;
}

// Random operands with the reference's results. They are so coarse that bf16 holds every sample and its gradient, so
// neither a 16-bit dtype nor TF32 needs a looser tolerance.
struct Example {
  Layer layer;
  int64_t taps, height, width;
  Tensor input, offset, weight, bias, mask, grad_output;
  Tensor output, grad_input, grad_offset, grad_weight, grad_bias, grad_mask;

  // `edit` changes the operands before the reference sees them.
  explicit Example(const Layer& given, const std::function<void(Example&)>& edit = {})
      : layer(given),
        taps(layer.kernel[0] * layer.kernel[1]),
        height(layer.params.output_size(0, layer.input[2], layer.kernel[0])),
        width(layer.params.output_size(1, layer.input[3], layer.kernel[1])),
        input(coarse_tensor(layer.input, 1, 1, 3)),
        offset(coarse_tensor({layer.input[0], 2 * layer.offset_groups * taps, height, width}, 2, 0.25, 2.5)),
        weight(
            coarse_tensor({layer.outputs, layer.input[1] / layer.groups, layer.kernel[0], layer.kernel[1]}, 3, 1, 1)),
        bias(coarse_tensor({layer.outputs}, 4, 0.25, layer.is_modulated ? 2 : 0)),
        mask(coarse_tensor({layer.input[0], layer.offset_groups * taps, height, width}, 5, 0.5, 1)),
        grad_output(coarse_tensor({layer.input[0], layer.outputs, height, width}, 6, 1, 1)),
        output(grad_output.sizes),
        grad_input(input.sizes),
        grad_offset(offset.sizes),
        grad_weight(weight.sizes),
        grad_bias(bias.sizes),
        grad_mask(mask.sizes) {
    if (edit) edit(*this);
    for (int64_t index = 0; index < output.count(); ++index) {
      output[index] = bias[index / (height * width) % layer.outputs];
      grad_bias[index / (height * width) % layer.outputs] += grad_output[index];
    }
    for (int64_t plane = 0; plane < layer.input[0] * layer.input[1]; ++plane) {
      for (int64_t index = 0; index < taps * height * width; ++index)
        add_sample(plane, index / (height * width), index % (height * width));
    }
  }

  void add_sample(int64_t plane, int64_t tap, int64_t pixel) {
    const int64_t area = height * width, item = plane / layer.input[1], channel = plane % layer.input[1];
    const int64_t slot = (item * layer.offset_groups + channel * layer.offset_groups / layer.input[1]) * taps + tap;
    const int64_t place[] = {pixel / width, pixel % width},
                  in_kernel[] = {tap / layer.kernel[1], tap % layer.kernel[1]};
    double at[2];
    bool inside = true;
    for (int axis = 0; axis < 2; ++axis) {
      const DeformConvParams& params = layer.params;
      const int64_t start =
          place[axis] * params.stride[axis] - params.padding[axis] + in_kernel[axis] * params.dilation[axis];
      at[axis] = static_cast<double>(start) + offset[(2 * slot + axis) * area + pixel];
      inside = inside && at[axis] > -1 && at[axis] < static_cast<double>(layer.input[2 + axis]);
    }
    const double factor = layer.is_modulated ? mask[slot * area + pixel] : 1;
    // Calls `body(its index, its share along y, along x, below, beyond)` for each corner in the image.
    const auto for_each_corner = [&](const auto& body) {
      for (int corner = 0; inside && corner < 4; ++corner) {
        const int below = corner / 2, beyond = corner % 2;
        const double row = std::floor(at[0]) + below, column = std::floor(at[1]) + beyond;
        const auto y = static_cast<int64_t>(row), x = static_cast<int64_t>(column);
        if (y < 0 || y >= layer.input[2] || x < 0 || x >= layer.input[3]) continue;
        body((plane * layer.input[2] + y) * layer.input[3] + x, 1 - std::abs(at[0] - row), 1 - std::abs(at[1] - column),
             below, beyond);
      }
    };
    double sample = 0, grad = 0;
    for_each_corner([&](int64_t from, double y, double x, int, int) { sample += factor * y * x * input[from]; });
    const int64_t channels = weight.sizes[1], outputs = layer.outputs / layer.groups;
    for (int64_t to = channel / channels * outputs; to < (channel / channels + 1) * outputs; ++to) {
      const int64_t of_weight = (to * channels + channel % channels) * taps + tap;
      const int64_t of_output = (item * layer.outputs + to) * area + pixel;
      output[of_output] += weight[of_weight] * sample;
      grad_weight[of_weight] += grad_output[of_output] * sample;
      grad += grad_output[of_output] * weight[of_weight];
    }
    for_each_corner([&](int64_t from, double y, double x, int below, int beyond) {
      grad_input[from] += grad * factor * y * x;
      grad_mask[slot * area + pixel] += grad * y * x * input[from];
      grad_offset[2 * slot * area + pixel] += grad * factor * (2 * below - 1) * x * input[from];
      grad_offset[(2 * slot + 1) * area + pixel] += grad * factor * (2 * beyond - 1) * y * input[from];
    });
  }
};

class DeformConv : public TargetTest {
 protected:
  void expect_matches_reference(const Example& example, bool with_gradients = true) {
    const Layer& layer = example.layer;
    SCOPED_TRACE(testing::PrintToString(layer.input) + " by " + testing::PrintToString(example.weight.sizes) +
                 " with " + std::to_string(layer.offset_groups) + " offset groups");
    const Operand x = input(example.input), offset = input(example.offset), weight = input(example.weight);
    const Operand bias = layer.is_modulated ? input(example.bias) : Operand{};
    const Operand mask = layer.is_modulated ? input(example.mask) : Operand{};
    const DeformConvInputs inputs{x, offset, weight, bias, mask};
    const Operand result = output(example.output.sizes);
    run(deform_conv2d, inputs, layer.params, result);
    EXPECT_TRUE(is_close(result, example.output));
    if (!with_gradients) return;

    const Operand grad_input = output(layer.input), grad_offset = output(example.offset.sizes);
    const Operand grad_weight = output(example.weight.sizes), grad_bias = output(example.bias.sizes);
    const Operand grad_mask = layer.is_modulated ? output(example.mask.sizes) : Operand{};
    run(deform_conv2d_backward, inputs, layer.params, input(example.grad_output),
        DeformConvGradients{grad_input, grad_offset, grad_weight, grad_bias, grad_mask});
    EXPECT_TRUE(is_close(grad_input, example.grad_input));
    EXPECT_TRUE(is_close(grad_offset, example.grad_offset));
    EXPECT_TRUE(is_close(grad_weight, example.grad_weight));
    EXPECT_TRUE(is_close(grad_bias, example.grad_bias));
    EXPECT_TRUE(!layer.is_modulated || is_close(grad_mask, example.grad_mask));
  }
};

const char* const kSkipped = "tensor_cores,cublas,sorted_samples";

TEST_P(DeformConv, AsInADetector) {
  const Example example({{1, 16, 7, 19}, 8});
  for_each_variant({kSkipped}, [&] { expect_matches_reference(example); });
}

TEST_P(DeformConv, WithEachWidthOfTile) {
  run.context.allow_tf32 = true;
  for (const int64_t outputs : {70, 260}) expect_matches_reference(Example({{1, 8, 3, 4}, outputs, 1, 1, {1, 3}}));
  for (const int64_t outputs : {7, 70, 260}) {
    const Example example({{1, 64, 3, 4}, outputs, 1, 1, {1, 3}});
    expect_matches_reference(example);
    for_each_variant({"narrow_tiles", "narrow_tiles,register_samples"},
                     [&] { expect_matches_reference(example, false); });
  }
}

// One tile with a long K, which several blocks share.
TEST_P(DeformConv, WithEachWidthOfTileInSlices) {
  for (const int64_t outputs : {70, 130}) {
    const Example example({{1, 128, 2, 3}, outputs});
    for (const bool allows_tf32 : {false, true}) {
      run.context.allow_tf32 = allows_tf32;
      for_each_variant({"narrow_tiles"}, [&] { expect_matches_reference(example, false); });
    }
  }
}

// More cells than a block of the sort takes, and some samples outside the image.
TEST_P(DeformConv, WithSortedSamples) {
  const Example example({{2, 64, 15, 17}, 3, 1, 2, {1, 1}, {}});
  for_each_variant({"few_samples"}, [&] { expect_matches_reference(example); });
}

TEST_P(DeformConv, OnOneChannel) { expect_matches_reference(Example({{2, 1, 4, 5}, 6})); }

// Each step has several samples of one tap, and the table is refilled.
TEST_P(DeformConv, WithNarrowOffsetGroupsThatFillALine) {
  run.context.allow_tf32 = true;
  for (const int64_t offset_groups : {2, 8, 16})
    expect_matches_reference(Example({{1, 64, 3, 4}, 5, 1, offset_groups}), false);
}

TEST_P(DeformConv, WithMoreChannelsThanAWarpTakesAtOnce) {
  expect_matches_reference(Example({{1, 320, 2, 3}, 3, 1, 1, {1, 2}, {}}));
}

TEST_P(DeformConv, WithGroupsAndOffsetGroupsThatCross) {
  run.context.deterministic = true;
  expect_matches_reference(Example({{2, 18, 3, 4}, 6, 2, 3}));
}

// With cuBLAS, each group's weight takes eight slices of the pixels, and one pixel is left over.
TEST_P(DeformConv, WithGroupsOverManyPixels) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU slices the pixels";
  expect_matches_reference(Example({{1, 4, 113, 145}, 4, 2, 1, {1, 1}, {}}));
}

TEST_P(DeformConv, DepthwiseAndWithNoMaskOrBias) {
  expect_matches_reference(Example({{1, 3, 5, 6}, 3, 3, 1, {2, 3}, {{2, 1}, {0, 2}, {1, 2}}, false}));
}

TEST_P(DeformConv, NanAndInfinityReachOnlyWhatDependsOnThem) {
  for_each_variant({kSkipped}, [&] {
    const auto in_input = [](Example& example) { put_non_finite(example.input, 1); };
    expect_matches_reference(Example({{1, 64, 6, 7}, 4, 1, 1, {1, 2}}, in_input), false);
    const Layer layer{{1, 9, 6, 7}, 4};
    expect_matches_reference(Example(layer, in_input), false);
    expect_matches_reference(Example(layer, [](Example& example) { put_non_finite(example.weight, 2); }), false);
    expect_matches_reference(Example(layer, [](Example& example) { put_non_finite(example.offset, 3); }));
  });
}

TEST_P(DeformConv, MatchesOnRandomProblems) {
  for_each_trial({kSkipped, "few_samples,tensor_cores"}, [&](Draw& draw) {
    Layer layer{{draw.between(1, 2), 0, 0, 0}, 0, draw.one_of({1, 1, 2}), draw.one_of({1, 1, 2, 3})};
    layer.input[1] = layer.groups * layer.offset_groups * draw.size(10);
    if (layer.groups * layer.offset_groups <= 2 && draw.one_in(3)) layer.input[1] = layer.groups * 64;
    layer.outputs = layer.groups * draw.size(12);
    layer.is_modulated = !draw.one_in(4);
    for (int axis = 0; axis < 2; ++axis) {
      layer.kernel[axis] = draw.between(1, 3);
      layer.params.stride[axis] = draw.between(1, 2);
      layer.params.padding[axis] = draw.between(0, 1);
      layer.params.dilation[axis] = draw.between(1, 2);
      layer.input[2 + axis] = layer.params.dilation[axis] * (layer.kernel[axis] - 1) + draw.size(axis == 0 ? 3 : 18);
    }
    expect_matches_reference(Example(layer));
  });
}

TEST_P(DeformConv, NamesTheWrongArgument) {
  const Operand x = output({1, 4, 5, 5}), offset = output({1, 18, 3, 3}), weight = output({2, 4, 3, 3});
  const Operand y = output({1, 2, 3, 3});
  const DeformConvInputs inputs{x, offset, weight, {}, {}};
  EXPECT_TRUE(is_rejected(deform_conv2d(inputs, {}, x, {}), "output must have shape [1, 2, 3, 3], got [1, 4, 5, 5]"));
  EXPECT_TRUE(is_rejected(deform_conv2d(inputs, {{1, 0}}, y, {}), "stride must be between 1 and"));
  EXPECT_TRUE(is_rejected(deform_conv2d({x, y, weight, {}, {}}, {}, y, {}), "offset must have 18 channels for each"));
  EXPECT_TRUE(is_rejected(deform_conv2d_backward(inputs, {}, y, {{}, {}, {}, {}, offset}, {}),
                          "grad_mask must be absent if mask is"));
}

FATOPS_TEST_EVERY_DTYPE(DeformConv);

}  // namespace
}  // namespace fatops::tests
