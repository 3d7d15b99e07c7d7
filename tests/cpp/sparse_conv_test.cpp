#include "fixture.h"
#include "points.h"

namespace fatops::tests {
namespace {

// Random operands with the reference's results. `neighbors` is [output rows, K].
struct Example {
  Tensor features, weight, bias, grad_output;
  Tensor output, grad_features, grad_weight, grad_bias;

  Example(const Tensor& neighbors, int64_t input_rows, int64_t in_channels, int64_t out_channels)
      : features(random_tensor({input_rows, in_channels}, 1)),
        weight(random_tensor({neighbors.sizes[1], in_channels, out_channels}, 2)),
        bias(random_tensor({out_channels}, 3)),
        grad_output(random_tensor({neighbors.sizes[0], out_channels}, 4)),
        output(grad_output.sizes),
        grad_features(features.sizes),
        grad_weight(weight.sizes),
        grad_bias(bias.sizes) {
    const int64_t volume = neighbors.sizes[1];
    for (int64_t to = 0; to < output.count(); ++to) {
      const int64_t row = to / out_channels, column = to % out_channels;
      output[to] = bias[column];
      grad_bias[column] += grad_output[to];
      for (int64_t offset = 0; offset < volume; ++offset) {
        const auto neighbor = static_cast<int64_t>(neighbors[row * volume + offset]);
        for (int64_t channel = 0; neighbor >= 0 && channel < in_channels; ++channel) {
          const int64_t from = neighbor * in_channels + channel;
          const int64_t tap = (offset * in_channels + channel) * out_channels + column;
          output[to] += features[from] * weight[tap];
          grad_features[from] += grad_output[to] * weight[tap];
          grad_weight[tap] += grad_output[to] * features[from];
        }
      }
    }
  }
};

Tensor neighbors_between(const OwnedCoordinateMap& from, const OwnedCoordinateMap& to, const Tensor& displacements) {
  return reference_neighbors(to_tensor(from.coordinates), to_tensor(to.coordinates), displacements);
}

class SparseConv : public TargetTest {
 protected:
  OwnedCoordinateMap random_map(int64_t points = 400) {
    return {run, {to_array(random_points(points, 3, 5, 1), DType::i32, device()), {}, {}}};
  }

  OwnedCoordinateMap halved(const OwnedCoordinateMap& fine) {
    return {run, {fine.coordinates, host_table({{3}, {2, 2, 2}}), {}}};
  }

  void expect_matches(const Example& example, const KernelMap& map) {
    const Operand features = input(example.features), weight = input(example.weight);
    const Operand result = output(example.output.sizes), grad_features = output(example.features.sizes);
    const Operand grad_weight = output(example.weight.sizes), grad_bias = output(example.bias.sizes);
    run(sparse_conv, features, weight, input(example.bias), map, result);
    run(sparse_conv_backward, features, weight, map, input(example.grad_output),
        SparseConvGradients{grad_features, grad_weight, grad_bias});
    EXPECT_TRUE(is_close(result, example.output));
    EXPECT_TRUE(is_close(grad_features, example.grad_features));
    EXPECT_TRUE(is_close(grad_weight, example.grad_weight));
    EXPECT_TRUE(is_close(grad_bias, example.grad_bias));
  }

  // The operands are exact in TF32, so allowing it needs no other tolerance.
  void expect_matches_with_and_without_tf32(const Example& example, const KernelMap& map) {
    run.context.allow_tf32 = false;
    expect_matches(example, map);
    run.context.allow_tf32 = true;
    if (dtype() == DType::f32 && device().is_cuda()) expect_matches(example, map);
  }

  const Array cube = cube_displacements(3, 3);
};

TEST_P(SparseConv, SubmanifoldMatchesForAnyNumberOfChannels) {
  const OwnedCoordinateMap points = random_map();
  const OwnedKernelMap map(run, points, points, cube);
  const Tensor neighbors = neighbors_between(points, points, to_tensor(cube));
  for (const Sizes& channels : {Sizes{1, 1}, Sizes{3, 32}, Sizes{19, 5}, Sizes{64, 64}, Sizes{40, 136}}) {
    SCOPED_TRACE(testing::PrintToString(channels));
    expect_matches(Example(neighbors, points.rows(), channels[0], channels[1]), map);
  }
}

TEST_P(SparseConv, WideLayersMatch) {
  const OwnedCoordinateMap fine = random_map(150), coarse = halved(fine);
  const OwnedKernelMap map(run, fine, coarse, cube_displacements(3, 2));
  const Tensor neighbors = neighbors_between(coarse, fine, to_tensor(cube_displacements(3, 2)));
  for (const Sizes& channels : {Sizes{48, 64}, Sizes{96, 72}, Sizes{136, 256}}) {
    SCOPED_TRACE(testing::PrintToString(channels));
    expect_matches_with_and_without_tf32(Example(neighbors, fine.rows(), channels[0], channels[1]), map);
  }
}

// Enough rows for the widest tiles, and more pairs than a block holds at once.
TEST_P(SparseConv, ManyRowsMatch) {
  const OwnedCoordinateMap points(run, {to_array(random_points(9000, 3, 40, 1), DType::i32, device()), {}, {}});
  const OwnedKernelMap map(run, points, points, cube_displacements(3, 1));
  const Tensor neighbors = neighbors_between(points, points, to_tensor(cube_displacements(3, 1)));
  for (const int64_t channels : {120, 250}) {
    expect_matches_with_and_without_tf32(Example(neighbors, points.rows(), 8, channels), map);
  }
}

TEST_P(SparseConv, FusesAReluAfterAKernelOfManyOffsets) {
  const OwnedCoordinateMap points = random_map(200);
  const OwnedKernelMap map(run, points, points, cube_displacements(3, 5));
  Example example(neighbors_between(points, points, to_tensor(cube_displacements(3, 5))), points.rows(), 3, 20);
  for (double& value : example.output.values) value = std::max(value, 0.0);
  const Operand result = output(example.output.sizes);
  run(sparse_conv_relu, input(example.features), input(example.weight), input(example.bias), map, result);
  EXPECT_TRUE(is_close(result, example.output));
}

TEST_P(SparseConv, StridedAndTransposedShareOneMap) {
  const OwnedCoordinateMap fine = random_map(), coarse = halved(fine);
  for (const int64_t size : {2, 3}) {
    SCOPED_TRACE(size);
    const OwnedKernelMap map(run, fine, coarse, cube_displacements(3, size));
    const Tensor down = neighbors_between(coarse, fine, to_tensor(cube_displacements(3, size)));
    const Tensor up = neighbors_between(fine, coarse, to_tensor(cube_displacements(3, size, -1)));
    expect_matches(Example(down, fine.rows(), 16, 32), map);
    expect_matches(Example(up, coarse.rows(), 32, 16), map.map().transposed());
  }
}

TEST_P(SparseConv, ASymmetricMapIsItsOwnMirror) {
  const OwnedCoordinateMap points = random_map();
  const OwnedKernelMap owned(run, points, points, cube);
  KernelMap map = owned;
  map.backward = {map.forward.neighbors, map.forward.order, true};
  expect_matches(Example(neighbors_between(points, points, to_tensor(cube)), points.rows(), 16, 16), map);
}

TEST_P(SparseConv, WithNoPointsZeroesTheWeightGradient) {
  const OwnedCoordinateMap points = random_map(0);
  expect_matches(Example(Tensor({0, 27}), 0, 8, 8), OwnedKernelMap(run, points, points, cube));
}

TEST_P(SparseConv, TakesStridedViewsAndAWeightOfAnotherDtype) {
  const OwnedCoordinateMap points = random_map();
  const Example example(neighbors_between(points, points, to_tensor(cube)), points.rows(), 8, 12);
  const Operand features = input(reversed_axes(example.features));
  const Array weight = to_array(reversed_axes(example.weight), DType::f32, device());
  const Operand result = output({12, points.rows()});
  run(sparse_conv, reversed_axes(features), reversed_axes(weight), input(example.bias),
      OwnedKernelMap(run, points, points, cube), reversed_axes(result));
  EXPECT_TRUE(is_close(result, reversed_axes(example.output)));
}

TEST_P(SparseConv, MatchesOnRandomProblems) {
  for_each_trial({"tensor_cores"}, [&](Draw& draw) {
    const int dimension = draw.between(1, 3), size = draw.between(1, 3);
    const Tensor points = random_points(draw.size(300), dimension, dimension == 1 ? 90 : 5, 1);
    const OwnedCoordinateMap fine(run, {input(points, DType::i32), {}, {}});
    const Tensor cell({dimension}, Point(dimension, draw.between(1, 2)));
    const OwnedCoordinateMap coarse(run, {fine.coordinates, host_table(cell), {}});
    const Array offsets = cube_displacements(dimension, size);
    const int in_channels = draw.size(draw.one_of({8, 40, 140})), out_channels = draw.size(in_channels > 40 ? 40 : 140);
    SCOPED_TRACE(testing::PrintToString(Sizes{fine.rows(), coarse.rows(), dimension, size, in_channels, out_channels}));
    expect_matches(Example(neighbors_between(coarse, fine, to_tensor(offsets)), fine.rows(), in_channels, out_channels),
                   OwnedKernelMap(run, fine, coarse, offsets));
  });
}

TEST_P(SparseConv, NamesTheWrongArgument) {
  const OwnedCoordinateMap points = random_map(1);
  const OwnedKernelMap map(run, points, points, cube);
  const Operand features = output({1, 4}), weight = output({27, 4, 6}), result = output({1, 6});
  EXPECT_TRUE(is_rejected(sparse_conv(features, output({8, 4, 6}), {}, map, result, {}),
                          "weight must have shape [27, 4, any], got [8, 4, 6]"));
  EXPECT_TRUE(is_rejected(sparse_conv(output({2, 4}), weight, {}, map, result, {}),
                          "features must have shape [1, any], got [2, 4]"));
  EXPECT_TRUE(
      is_rejected(sparse_conv(features, weight, output({5}), map, result, {}), "bias must have shape [6], got [5]"));
  const KernelMap forward_only{map.map().forward, {}, {}};
  EXPECT_TRUE(
      is_rejected(sparse_conv_backward(features, weight, forward_only, result, {{}, output({27, 4, 6}), {}}, {}),
                  "map.pairs.inputs must be an array"));
}

FATOPS_TEST_EVERY_DTYPE(SparseConv);

}  // namespace
}  // namespace fatops::tests
