#include <cmath>

#include "fixture.h"
#include "points.h"

namespace fatops::tests {
namespace {

// Random operands with the reference's results. `neighbors` is [output rows, K].
struct Example {
  Tensor features, weight, bias, grad_output;
  Tensor output, grad_features, grad_weight, grad_bias;

  // `alter` may change the operands before the results are worked out.
  Example(const Tensor& neighbors, int64_t input_rows, int64_t in_channels, int64_t out_channels,
          const std::function<void(Example&)>& alter = {})
      : features(random_tensor({input_rows, in_channels}, 1)),
        weight(random_tensor({neighbors.sizes[1], in_channels, out_channels}, 2)),
        bias(random_tensor({out_channels}, 3)),
        grad_output(random_tensor({neighbors.sizes[0], out_channels}, 4)),
        output(grad_output.sizes),
        grad_features(features.sizes),
        grad_weight(weight.sizes),
        grad_bias(bias.sizes) {
    if (alter) alter(*this);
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

// The table of a dense product.
Tensor own_rows(int64_t rows) {
  Tensor neighbors({rows, 1});
  for (int64_t row = 0; row < rows; ++row) neighbors[row] = static_cast<double>(row);
  return neighbors;
}

constexpr double kSlope = 0.25;

Tensor finished(Tensor sums, const Tensor& residual, Activation activation) {
  for (int64_t index = 0; index < sums.count(); ++index) {
    const double sum = sums[index] + (residual.count() > 0 ? residual[index] : 0);
    const double if_negative = activation == Activation::relu    ? 0
                               : activation == Activation::lrelu ? kSlope * sum
                                                                 : sum;
    sums[index] = sum < 0 ? if_negative : sum;
  }
  return sums;
}

// `matrix` between `margin` columns of `filler` on each side, and the view that undoes that.
Tensor with_margins(const Tensor& matrix, int64_t margin, double filler) {
  const int64_t width = matrix.sizes[1], pitch = width + 2 * margin;
  Tensor wide({matrix.sizes[0], pitch}, std::vector<double>(matrix.sizes[0] * pitch, filler));
  for (int64_t index = 0; index < matrix.count(); ++index)
    wide[index / width * pitch + margin + index % width] = matrix[index];
  return wide;
}

View without_margins(View view, int64_t margin) {
  view.data = static_cast<char*>(view.data) + margin * size_of(view.dtype);
  view.sizes[1] -= 2 * margin;
  return view;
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

  // Runs `body` in each arithmetic that this target has for its dtype.
  void for_each_arithmetic(const std::function<void()>& body) {
    for_each_variant({dtype() == DType::f64 ? "cublas" : "tensor_cores"}, body);
    if (!device().is_cuda() || dtype() != DType::f32) return;
    SCOPED_TRACE("TF32");
    run.context.allow_tf32 = true;
    body();
    run.context.allow_tf32 = false;
  }

  // `weight`, which `storage` then holds.
  View packed(const Tensor& weight, Array& storage) {
    storage = Array(dtype(), device(), weight.sizes);
    View view;
    run(pack_sparse_conv_weight, input(weight, DType::f32), dtype(), storage.view().data, &view);
    return view;
  }

  // Features, residual and output are columns of wider arrays, whose other columns must be neither used nor changed.
  // With no `map` the product is dense.
  void expect_fused_matches(const Example& example, const KernelMap* map, Activation activation, int64_t margin,
                            const SparseConvSchedule& schedule = {}) {
    SCOPED_TRACE(testing::Message() << "activation " << static_cast<int>(activation) << ", margin " << margin);
    const Tensor residual = random_tensor(example.output.sizes, 5);
    const Operand features = to_array(with_margins(example.features, margin, NAN), dtype(), device());
    const Operand residuals = to_array(with_margins(residual, margin, NAN), dtype(), device());
    const Operand result = to_array(with_margins(example.grad_output, margin, 1), dtype(), device());
    const Operand bias = input(example.bias);
    const Epilogue epilogue{bias, without_margins(residuals, margin), activation, kSlope};
    const Sizes& sizes = example.weight.sizes;
    Array storage;
    if (map != nullptr) {
      run(sparse_conv_fused, without_margins(features, margin), packed(example.weight, storage), *map, epilogue,
          schedule, without_margins(result, margin));
    } else {
      run(linear_rows, without_margins(features, margin),
          packed({{sizes[1], sizes[2]}, example.weight.values}, storage), epilogue, without_margins(result, margin));
    }
    EXPECT_TRUE(is_close(result, with_margins(finished(example.output, residual, activation), margin, 1)));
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

// So few rows would otherwise get narrower tiles.
TEST_P(SparseConv, TilesOf96ColumnsMatch) {
  const OwnedCoordinateMap points = random_map(150);
  const OwnedKernelMap map(run, points, points, cube_displacements(3, 2));
  const Tensor neighbors = neighbors_between(points, points, to_tensor(cube_displacements(3, 2)));
  for (const Sizes& channels : {Sizes{24, 96}, Sizes{19, 83}}) {
    SCOPED_TRACE(testing::PrintToString(channels));
    const Example example(neighbors, points.rows(), channels[0], channels[1]);
    for_each_variant({"narrow_tiles"}, [&] { expect_matches_with_and_without_tf32(example, map); });
  }
}

// Most lists are so short that their last rounds are empty. In fp32 the infinity is summed again. The larger kernel
// takes a launch for each round.
TEST_P(SparseConv, TheWeightsGradientMatchesInRounds) {
  const OwnedCoordinateMap points = random_map(200);
  const auto plant = [](Example& operands) { operands.features[operands.features.count() - 1] = INFINITY; };
  for (const int size : {2, 3}) {
    const Array offsets = cube_displacements(3, size);
    const OwnedKernelMap map(run, points, points, offsets);
    const Tensor neighbors = neighbors_between(points, points, to_tensor(offsets));
    for (const Sizes& channels : {Sizes{3, 8}, Sizes{40, 40}}) {
      SCOPED_TRACE(testing::PrintToString(Sizes{size, channels[0], channels[1]}));
      const Example example(neighbors, points.rows(), channels[0], channels[1], plant);
      for_each_variant({"few_pairs"}, [&] { expect_matches(example, map); });
    }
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

// As in a network's first layer. The second window takes two passes over the table.
TEST_P(SparseConv, FewChannelsUnderALargeWindowMatch) {
  const OwnedCoordinateMap points = random_map(70);
  for (const Sizes& sizes : {Sizes{5, 3, 32}, Sizes{6, 4, 40}}) {
    SCOPED_TRACE(testing::PrintToString(sizes));
    const Array offsets = cube_displacements(3, static_cast<int>(sizes[0]));
    const OwnedKernelMap owned(run, points, points, offsets);
    KernelMap map = owned;
    if (sizes[0] % 2 == 1) map.backward = {map.forward.neighbors, map.forward.order, true};
    const auto plant = [](Example& operands) {
      operands.weight[1] = NAN;
      operands.grad_output[5] = INFINITY;
    };
    expect_matches(
        Example(neighbors_between(points, points, to_tensor(offsets)), points.rows(), sizes[1], sizes[2], plant), map);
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

TEST_P(SparseConv, FusesAnEpilogueInPlaceAmongOtherColumns) {
  const OwnedCoordinateMap points = random_map(150);
  const OwnedKernelMap map(run, points, points, cube);
  const Tensor neighbors = neighbors_between(points, points, to_tensor(cube));
  const Example whole(neighbors, points.rows(), 16, 48), ragged(neighbors, points.rows(), 5, 19);
  for_each_arithmetic([&] {
    expect_fused_matches(whole, &map.map(), Activation::relu, 8);
    expect_fused_matches(whole, &map.map(), Activation::lrelu, 3);
    expect_fused_matches(ragged, &map.map(), Activation::linear, 0);
  });
}

// A long K over few rows is split, and the counters in the schedule must come back to 0 for the next layer.
TEST_P(SparseConv, LayersShareOneSchedule) {
  const OwnedCoordinateMap points = random_map(200);
  const OwnedKernelMap map(run, points, points, cube);
  const Tensor neighbors = neighbors_between(points, points, to_tensor(cube));
  const Operand tiles = output({kSparseConvScheduleSize}, DType::i32);
  run(schedule_sparse_conv, map.map().forward, tiles);
  for (const int64_t out_channels : {72, 16}) {
    const Example example(neighbors, points.rows(), 128, out_channels);
    expect_fused_matches(example, &map.map(), Activation::relu, 8, {tiles});
    expect_fused_matches(example, &map.map(), Activation::lrelu, 0, {tiles, 1});
  }
}

TEST_P(SparseConv, PackedOperandsInChunksNeedNoCopy) {
  if (!device().is_cuda()) GTEST_SKIP() << "the CPU packs the weight's panels in every call";
  const OwnedCoordinateMap points = random_map();
  const OwnedKernelMap map(run, points, points, cube_displacements(3, 2));
  const Operand features = output({points.rows(), 32}), residual = output({points.rows(), 48});
  const Operand result = output({points.rows(), 48});
  for_each_arithmetic([&] {
    Array storage;
    const View weight = packed(random_tensor({8, 16, 32}, 1), storage);
    Context context = run.context;
    context.size_only = true;
    const Status status =
        sparse_conv_fused(without_margins(features, 8), weight, map, {{}, without_margins(residual, 8)}, {},
                          without_margins(result, 8), context);
    EXPECT_TRUE(status.ok()) << status.message;
    EXPECT_EQ(status.workspace_bytes, 0);
  });
}

// Enough rows for the widest tiles, and for cuBLAS where it is installed.
TEST_P(SparseConv, DenseProductsMatch) {
  const Example small(own_rows(70), 70, 13, 7), large(own_rows(8600), 8600, 8, 248);
  for_each_arithmetic([&] {
    expect_fused_matches(small, nullptr, Activation::lrelu, 1);
    expect_fused_matches(large, nullptr, Activation::relu, 8);
  });
  for (const Sizes& empty : {Sizes{0, 4}, Sizes{5, 0}})
    expect_fused_matches(Example(own_rows(empty[0]), empty[0], empty[1], 8), nullptr, Activation::relu, 0);
}

// The reference multiplies only the pairs that exist, in plain arithmetic.
TEST_P(SparseConv, NonFiniteValuesReachOnlyTheResultsThatDependOnThem) {
  const OwnedCoordinateMap points = random_map(150);
  const OwnedKernelMap map(run, points, points, cube);
  const Tensor neighbors = neighbors_between(points, points, to_tensor(cube));
  const auto plant = [](Tensor& tensor) {
    tensor[tensor.count() / 7] = INFINITY;
    tensor[tensor.count() / 3 + 1] = NAN;
    tensor[tensor.count() - 1] = -INFINITY;
  };
  for (const Sizes& channels : {Sizes{3, 20}, Sizes{128, 40}}) {
    for (Tensor Example::* operand : {&Example::features, &Example::weight, &Example::grad_output}) {
      SCOPED_TRACE(testing::PrintToString(channels));
      const Example example(neighbors, points.rows(), channels[0], channels[1],
                            [&](Example& operands) { plant(operands.*operand); });
      for_each_arithmetic([&] {
        expect_matches(example, map);
        if (operand != &Example::grad_output) expect_fused_matches(example, &map.map(), Activation::relu, 0);
      });
    }
  }
}

TEST_P(SparseConv, NonFiniteValuesInTheWidestTilesStayInTheirRows) {
  const Example example(own_rows(8600), 8600, 8, 248, [](Example& operands) {
    operands.features[8 * 77 + 3] = INFINITY;
    operands.features[8 * 8599] = NAN;
    operands.weight[248 * 5 + 201] = -INFINITY;
  });
  for_each_arithmetic([&] { expect_fused_matches(example, nullptr, Activation::lrelu, 0); });
}

// As bf16, which split TF32 uses for its corrections, the largest float is infinite.
TEST_P(SparseConv, TheLargestFloatsStayFinite) {
  if (dtype() != DType::f32) GTEST_SKIP() << "this is about fp32";
  const Operand result = output({1, 1});
  run(linear_rows, input({{1, 1}, {0x1.fffffep127}}), input({{1, 1}, {0.25}}), Epilogue{}, result);
  EXPECT_TRUE(is_close(result, {{1, 1}, {0x1.fffffep125}}));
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
  for_each_trial({"tensor_cores,few_pairs", "narrow_tiles,few_pairs"}, [&](Draw& draw) {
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

// A network's first, middle and last layers each have kernels of their own.
TEST_P(SparseConv, UsualLayersMatchOnRandomProblems) {
  for_each_trial({"few_pairs"}, [&](Draw& draw) {
    enum class Place : int { first, middle, last };
    const Place place = draw.one_of({Place::first, Place::middle, Place::last});
    const bool is_first = place == Place::first;
    if (place == Place::last) {
      const int rows = 500 + draw.size(200), in_channels = 31 + draw.size(30), out_channels = 31 + draw.size(30);
      const Example example(own_rows(rows), rows, in_channels, out_channels);
      const Activation activation = draw.one_of({Activation::linear, Activation::relu, Activation::lrelu});
      return expect_fused_matches(example, nullptr, activation, draw.between(0, 8));
    }
    const OwnedCoordinateMap points = random_map(draw.size(150));
    const Array offsets = cube_displacements(3, is_first ? draw.between(4, 5) : 2);
    const int in_channels = is_first ? draw.between(1, 4) : 8 * draw.between(5, 10);
    const int out_channels = 8 * (is_first ? draw.between(1, 4) : draw.between(5, 10));
    SCOPED_TRACE(testing::PrintToString(Sizes{points.rows(), offsets.view().sizes[0], in_channels, out_channels}));
    expect_matches(
        Example(neighbors_between(points, points, to_tensor(offsets)), points.rows(), in_channels, out_channels),
        OwnedKernelMap(run, points, points, offsets));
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
  EXPECT_TRUE(is_rejected(sparse_conv_fused(features, weight, map, {{}, features}, {}, result, {}),
                          "residual must have shape [1, 6], got [1, 4]"));
  EXPECT_TRUE(is_rejected(sparse_conv_fused(features, weight, map, {{}, {}, Activation::tanh}, {}, result, {}),
                          "activation must be linear, relu or lrelu"));
  EXPECT_TRUE(is_rejected(sparse_conv_fused(features, weight, map, {}, {output({8}, DType::i32)}, result, {}),
                          "schedule.tiles must have shape [4096], got [8]"));
  EXPECT_TRUE(is_rejected(linear_rows(features, output({5, 6}), {}, result, {}),
                          "weight must have shape [4, any], got [5, 6]"));
  View view;
  EXPECT_TRUE(is_rejected(pack_sparse_conv_weight(weight, dtype(), nullptr, &view, {}), "storage must"));
}

FATOPS_TEST_EVERY_DTYPE(SparseConv);

}  // namespace
}  // namespace fatops::tests
