#include <cmath>

#include "fixture.h"

namespace fatops::tests {
namespace {

// Random operands with the reference's results. The packed form's are in `offset` and `grad_offset`.
struct Example {
  DcnParams params;
  bool packed;
  std::vector<std::pair<int, int>> taps;  // Row and column.
  Tensor input, offset, mask, grad_output;
  Tensor output, grad_input, grad_offset, grad_mask;

  Example(const Sizes& sizes, const DcnParams& window, bool is_packed) : params(window), packed(is_packed) {
    const int height = params.rows.kernel_size, width = params.columns.kernel_size;
    for (int tap = 0; tap < height * width; ++tap) {
      if (!params.remove_center || tap != width / 2 * height + height / 2)
        taps.emplace_back(tap % height, tap / height);
    }
    const auto per_pixel = [&](int64_t columns, unsigned seed) {
      return random_tensor({sizes[0], params.rows.output_size(sizes[1]), params.columns.output_size(sizes[2]), columns},
                           seed);
    };
    const int64_t samples = params.groups * static_cast<int64_t>(taps.size());
    input = random_tensor(sizes, 1);
    offset = per_pixel(packed ? (3 * samples + 7) / 8 * 8 : 2 * samples, 2);
    mask = per_pixel(samples, 3);
    grad_output = per_pixel(sizes[3], 4);
    solve();
  }

  void solve() {
    output = Tensor(grad_output.sizes);
    grad_input = Tensor(input.sizes);
    grad_offset = Tensor(offset.sizes);
    grad_mask = Tensor(mask.sizes);
    for (int64_t sample = 0; sample < mask.count(); ++sample) add_sample(sample);
  }

  double position(const DcnAxis& axis, int64_t index, int tap, double shift) const {
    const int radius = axis.dilation * (axis.kernel_size - 1) / 2;
    return static_cast<double>(index * axis.stride - axis.padding + radius) +
           params.offset_scale * (tap * axis.dilation - radius + shift);
  }

  void add_sample(int64_t sample) {
    const auto count = static_cast<int64_t>(taps.size());
    const int64_t tap = sample % count, group = sample / count % params.groups, pixel = sample / mask.sizes[3];
    const int64_t first = pixel * offset.sizes[3] + group * count * (packed ? 3 : 2), at = first + 2 * tap;
    const double weight = packed ? offset[first + 2 * count + tap] : mask[sample];
    double& grad_weight = packed ? grad_offset[first + 2 * count + tap] : grad_mask[sample];
    const int64_t rows = output.sizes[1], columns = output.sizes[2], channels = input.sizes[3] / params.groups;
    const double x = position(params.columns, pixel % columns, taps[tap].second, offset[at]);
    const double y = position(params.rows, pixel / columns % rows, taps[tap].first, offset[at + 1]);
    const auto height = static_cast<double>(input.sizes[1]), width = static_cast<double>(input.sizes[2]);
    const bool is_live = x > -1 && x < width && y > -1 && y < height;
    double slope_x = 0, slope_y = 0;
    for (int corner = 0; is_live && corner < 4; ++corner) {
      const double row = std::floor(y) + (corner >> 1), column = std::floor(x) + (corner & 1);
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      const double across = 1 - std::abs(x - column), down = 1 - std::abs(y - row);
      const int64_t source =
          pixel / (rows * columns) * input.sizes[1] * input.sizes[2] + std::llround(row * width + column);
      double product = 0;
      for (int64_t channel = group * channels; channel < (group + 1) * channels; ++channel) {
        const int64_t from = source * input.sizes[3] + channel, to = pixel * input.sizes[3] + channel;
        output[to] += weight * across * down * input[from];
        grad_input[from] += weight * across * down * grad_output[to];
        product += input[from] * grad_output[to];
      }
      grad_weight += across * down * product;
      slope_x += product * down * (column > x ? 1 : -1);
      slope_y += product * across * (row > y ? 1 : -1);
      grad_offset[at] = weight * params.offset_scale * slope_x;
      grad_offset[at + 1] = weight * params.offset_scale * slope_y;
    }
  }
};

DcnParams usual(int groups) { return {{}, {}, groups, 1, false}; }

std::vector<std::string> general_kernels() { return {"window,by_cell"}; }

class Dcn : public TargetTest {
 protected:
  void expect_matches(const Example& example, DType samples = dtype()) {
    const Operand image = input(example.input), offset = input(example.offset, samples);
    const Operand mask = example.packed ? Operand{} : input(example.mask, samples);
    const Operand result = output(example.output.sizes), grad_input = output(example.input.sizes);
    const Operand grad_offset = output(example.offset.sizes, samples);
    const Operand grad_mask = example.packed ? Operand{} : output(example.mask.sizes, samples);
    const DcnOperands operands{image, offset, mask};
    run(dcn, operands, example.params, result);
    run(dcn_backward, operands, example.params, input(example.grad_output),
        DcnOperands{grad_input, grad_offset, grad_mask});
    EXPECT_TRUE(is_close(result, example.output));
    EXPECT_TRUE(is_close(grad_input, example.grad_input));
    EXPECT_TRUE(is_close(grad_offset, example.grad_offset));
    if (!example.packed) {
      EXPECT_TRUE(is_close(grad_mask, example.grad_mask));
    }
  }
};

TEST_P(Dcn, MatchesOnMapsOfSeveralPatches) {
  for (const bool packed : {false, true})
    expect_matches(Example({1, 19, 21, packed ? 64 : 48}, usual(packed ? 4 : 3), packed));
}

TEST_P(Dcn, WholePositionsTakeTheSlopeTowardsTheNextPixel) {
  Example example({1, 3, 50, 16}, usual(1), false);
  for (double& offset : example.offset.values) offset = std::trunc(offset);
  example.solve();
  for_each_variant(general_kernels(), [&] { expect_matches(example); });
}

TEST_P(Dcn, OffsetsMayReachAcrossTheWholeMap) {
  Example example({1, 40, 9, 16}, usual(1), true);
  example.params.offset_scale = 8;
  example.solve();
  expect_matches(example);
}

TEST_P(Dcn, NanAndInfinityReachOnlyWhatDependsOnThem) {
  for (const auto operand : {&Example::input, &Example::offset, &Example::mask, &Example::grad_output}) {
    Example example({1, 4, 5, 32}, usual(2), false);
    for (const unsigned seed : {1, 2}) put_non_finite(example.*operand, seed);
    if (operand == &Example::input) example.input[0] = NAN;  // What a sample off the map may be made to read.
    example.solve();
    for_each_variant(general_kernels(), [&] { expect_matches(example); });
  }
}

TEST_P(Dcn, EmptyOperandsGiveZeros) {
  for (const Sizes& sizes : {Sizes{0, 3, 3, 16}, Sizes{2, 0, 3, 16}, Sizes{1, 3, 3, 0}}) {
    DcnParams params = usual(1);
    params.rows.padding = 2;
    expect_matches(Example(sizes, params, true));
  }
}

TEST_P(Dcn, MatchesOnRandomProblems) {
  for_each_trial(general_kernels(), [&](Draw& draw) {
    DcnParams params = usual(draw.between(1, 4));
    Sizes sizes{draw.between(1, 2), draw.size(11), draw.size(11),
                int64_t{params.groups} * draw.one_of({16, 16, 32, draw.size(12)})};
    for (const auto& [axis, size] : {std::pair{&params.rows, &sizes[1]}, {&params.columns, &sizes[2]}}) {
      if (draw.one_in(2)) *axis = {draw.between(1, 5), draw.between(1, 3), draw.between(0, 3), draw.between(1, 2)};
      while (axis->output_size(*size) == 0) ++*size;
    }
    params.offset_scale = draw.one_of({1.0, 2.0, -0.5});
    params.remove_center = params.rows.kernel_size > 1 && draw.one_in(3);
    const Example example(sizes, params, draw.one_in(2));
    SCOPED_TRACE(testing::PrintToString(std::tuple{sizes, example.offset.sizes, example.taps, params.offset_scale}));
    expect_matches(example, draw.one_of({dtype(), dtype(), DType::f32}));
  });
}

TEST_P(Dcn, NamesTheWrongArgument) {
  const Operand image = output({1, 3, 4, 8}), offset = output({1, 3, 4, 36}), mask = output({1, 3, 4, 18});
  const auto with = [&](const DcnOperands& operands, const DcnParams& params) {
    return dcn(operands, params, image, {});
  };
  const DcnOperands good{image, offset, mask};
  EXPECT_TRUE(is_rejected(with(good, usual(3)), "groups must divide input's 8 channels, got 3"));
  EXPECT_TRUE(is_rejected(with({image, offset, {}}, usual(2)), "offset_mask must have shape [1, 3, 4, 56]"));
  EXPECT_TRUE(is_rejected(with({image, offset, offset}, usual(2)), "mask must have shape [1, 3, 4, 18]"));
  EXPECT_TRUE(is_rejected(with(good, {{7, 1, 1, 1}, {}, 2}), "padded height must be at least 7, got 5"));
  EXPECT_TRUE(is_rejected(with(good, {{}, {3, 0, 1, 1}, 2}), "stride must be between 1 and 65536, got 0"));
  EXPECT_TRUE(is_rejected(with(good, {{}, {}, 2, NAN}), "offset_scale must be finite, got nan"));
  EXPECT_TRUE(is_rejected(with(good, {{1, 1, 0, 1}, {1, 1, 0, 1}, 2, 1, true}), "more than one tap, got 1 x 1"));
  EXPECT_TRUE(is_rejected(dcn_backward(good, usual(2), mask, {}, {}), "grad_output must have shape [1, 3, 4, 8]"));
}

FATOPS_TEST_EVERY_DTYPE(Dcn);

}  // namespace
}  // namespace fatops::tests
