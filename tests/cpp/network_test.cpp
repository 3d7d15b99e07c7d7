#include <algorithm>
#include <cmath>
#include <future>

#include "fatops/c_network.h"
#include "fixture.h"
#include "network_file.h"
#include "points.h"

namespace fatops::tests {
namespace {

constexpr double kSlope = 0.25;

Tensor weight_named(const std::string& name) {
  const std::vector<SampleWeight> weights = sample_weights();
  const auto found = std::find_if(weights.begin(), weights.end(), [&](const auto& each) { return each.name == name; });
  return random_tensor(found->shape, found - weights.begin(), -0.5, 0.5);
}

Tensor matrix_of(const std::vector<Point>& rows, int64_t columns) {
  Tensor matrix({static_cast<int64_t>(rows.size()), columns}, {});
  for (const Point& row : rows) matrix.values.insert(matrix.values.end(), row.begin(), row.end());
  return matrix;
}

// The place of `point` among `rows`, at their end if it is new.
int64_t row_for(std::vector<Point>& rows, const Point& point) {
  const auto found = std::find(rows.begin(), rows.end(), point) - rows.begin();
  if (found == static_cast<int64_t>(rows.size())) rows.push_back(point);
  return found;
}

// `neighbors` is [rows, K], and `weight` [K, C_in, C_out] or [C_in, C_out].
Tensor convolved(const Tensor& input, const Tensor& neighbors, const Tensor& weight, const Tensor& bias = {}) {
  const int64_t volume = neighbors.sizes[1], depth = input.sizes[1], channels = weight.sizes.back();
  Tensor output({neighbors.sizes[0], channels});
  for (int64_t index = 0; index < output.count(); ++index) {
    output[index] = bias.values.empty() ? 0 : bias[index % channels];
    for (int64_t term = 0; term < volume * depth; ++term) {
      const auto row = static_cast<int64_t>(neighbors[index / channels * volume + term / depth]);
      if (row >= 0) output[index] += input[row * depth + term % depth] * weight[term * channels + index % channels];
    }
  }
  return output;
}

// What `sample_graph` computes.
struct Reference {
  Tensor per_point, per_item, items, dense{{2, 3, 64}};
  Sizes map_rows;

  Reference(const Tensor& features, const Tensor& points) {
    std::vector<Point> fine, coarse, firsts, batches;
    Sizes voxel;
    for (int64_t row = 0; row < points.sizes[0]; ++row) {
      Point point = point_at(points, row);
      voxel.push_back(row_for(fine, point));
      if (firsts.size() < fine.size()) firsts.push_back(point_at(features, row));
      std::for_each(point.begin() + 1, point.end(), [](double& value) { value = std::floor(value / 2) * 2; });
      row_for(coarse, point);
      row_for(batches, {point[0], 0, 0, 0});
    }
    std::sort(batches.begin(), batches.end());
    items = matrix_of(batches, 4);
    const Tensor fine_rows = matrix_of(fine, 4), coarse_rows = matrix_of(coarse, 4);
    map_rows = {fine_rows.sizes[0], coarse_rows.sizes[0], items.sizes[0]};
    const Tensor cross({7, 3}, {0, 0, -1, 0, -1, 0, -1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1});
    Tensor cube = to_tensor(cube_displacements(3, 2));
    const Tensor same = reference_neighbors(fine_rows, fine_rows, cross);

    Tensor b = convolved(matrix_of(firsts, 3), same, weight_named("w1"), weight_named("b1"));
    for (double& value : b.values) value = std::max(value, 0.0);
    Tensor c = convolved(b, same, weight_named("w2"));
    for (int64_t index = 0; index < c.count(); ++index)
      c[index] = (c[index] + b[index]) * (c[index] + b[index] < 0 ? kSlope : 1);
    const Tensor d = convolved(c, reference_neighbors(coarse_rows, fine_rows, cube), weight_named("w3"));
    for (double& value : cube.values) value = -value;
    const Tensor e = convolved(d, reference_neighbors(fine_rows, coarse_rows, cube), weight_named("w4"));
    Tensor f({map_rows[0], 24});
    for (int64_t index = 0; index < f.count(); ++index) f[index] = (index % 24 < 8 ? e : c)[index / 24 * 8 + index % 8];
    const Tensor g =
        convolved(f, reference_neighbors(fine_rows, fine_rows, Tensor({1, 3})), weight_named("w5"), weight_named("b5"));

    per_item = Tensor({map_rows[2], 5});
    for (int64_t index = 0; index < g.count(); ++index) {
      const double batch = fine[index / 5][0];
      const auto size = std::count_if(fine.begin(), fine.end(), [&](const Point& other) { return other[0] == batch; });
      per_item[row_for(batches, {batch, 0, 0, 0}) * 5 + index % 5] += g[index] / static_cast<double>(size);
    }
    per_point = Tensor({points.sizes[0], 5});
    for (int64_t index = 0; index < per_point.count(); ++index) {
      per_point[index] = g[voxel[index / 5] * 5 + index % 5] -
                         per_item[row_for(batches, {points[index / 5 * 4], 0, 0, 0}) * 5 + index % 5];
    }
    for (int64_t index = 0; index < 3 * map_rows[1]; ++index) {
      const Point& at = coarse[index / 3];
      const auto element = static_cast<int64_t>(at[0] * 192 + (at[1] + 4) * 8 + (at[2] + 4) * 2 + (at[3] + 4) / 2);
      dense[element + index % 3 * 64] = d[index / 3 * 16 + 9 + index % 3];
    }
  }
};

Array copy_of(const View& view) {
  Array host(view.dtype, Device::cpu(), {view.sizes, view.sizes + view.rank});
  check(copy_bytes(host.view().data, Device::cpu(), view.data, view.device, host.bytes()));
  return host;
}

Tensor padded(Tensor tensor, int64_t rows, double with) {
  tensor.sizes[0] = rows;
  tensor.values.resize(rows * tensor.sizes[1], with);
  return tensor;
}

class Networks : public TargetTest {
 protected:
  static std::string sample_file() {
    NetworkWriter writer;
    for (const auto& [name, shape] : sample_weights())
      writer.add(name, dtype(), shape, to_array(weight_named(name), dtype(), Device::cpu()).view().data);
    writer.add("slope", DType::f64, {1}, &kSlope);
    return writer.file(sample_graph(dtype()));
  }
  static OwnedNetwork sample() { return {in_memory(sample_file()), device()}; }

  // Six layers round their results.
  static double tolerance() {
    return dtype() == DType::bf16 ? 0.08 : dtype() == DType::f16 ? 0.01 : dtype() == DType::f32 ? 2e-5 : 1e-12;
  }
  static Array integers(const Tensor& tensor) { return to_array(tensor, DType::i32, device()); }

  // Every block starts as NaN, so that a step which reads what no step wrote shows.
  Status run_into(const OwnedNetwork& network, const Frame& frame, std::vector<NetworkOutput>& outputs) {
    const auto allocate = [](const View& form, void* state) {
      const Sizes sizes(form.sizes, form.sizes + form.rank);
      const std::vector<uint8_t> poison(form.count() * size_of(form.dtype), kPoison);
      return static_cast<Networks*>(state)
          ->blocks_.emplace_back(Array::from_host(poison.data(), form.dtype, form.device, sizes))
          .view()
          .data;
    };
    outputs.resize(network.info().outputs);
    return run_network(network.get(), frame, outputs.data(), network.info().outputs, {allocate, this}, run.context);
  }

  void expect_matches(const OwnedNetwork& network, const Tensor& points, DType coordinate_dtype, DType feature_dtype) {
    const Tensor features = random_tensor({points.sizes[0], 3}, 9);
    const Reference expected(features, points);
    const Array report = integers(Tensor({4}));
    const Operand given = input(features, feature_dtype), coordinates = input(points, coordinate_dtype);
    std::vector<NetworkOutput> outputs;
    check(run_into(network, {given, coordinates, report}, outputs));
    EXPECT_TRUE(is_close(copy_of(outputs[0].features), expected.per_point, tolerance()));
    EXPECT_TRUE(is_close(copy_of(outputs[1].features), expected.per_item, tolerance()));
    EXPECT_TRUE(is_close(copy_of(outputs[2].features), expected.dense, 4 * tolerance()));
    EXPECT_EQ(to_tensor(copy_of(outputs[1].map.coordinates)).values, expected.items.values);
    EXPECT_FALSE(outputs[0].map.coordinates.present());
    const std::vector<int32_t> counts = report.to_host<int32_t>();
    EXPECT_EQ(counts[0], 0);
    EXPECT_EQ(Sizes(counts.begin() + 1, counts.end()), expected.map_rows);
  }

 private:
  std::vector<Array> blocks_;
};

TEST_P(Networks, MatchTheReferenceOnAnyCloud) {
  const OwnedNetwork network = sample();
  for (const int64_t count : {0, 1, 300})
    expect_matches(network, random_points(count, 3, 4, count), DType::i32, dtype());
  expect_matches(network, random_points(40, 3, 4, 40), DType::i64, DType::f32);
}

TEST_P(Networks, MatchOnRandomProblems) {
  const OwnedNetwork network = sample();
  for_each_trial({}, [&](Draw& draw) {
    run.context.allow_tf32 = false;  // One layer's results are not exact in it, as the next one's inputs.
    const int count = draw.size(150), radius = draw.between(1, 4);
    const Tensor points = random_points(count, 3, radius, draw.between(0, 999));
    const DType coordinate_dtype = draw.one_of({DType::i32, DType::i64});
    expect_matches(network, points, coordinate_dtype, draw.one_of({dtype(), DType::f32}));
  });
}

TEST_P(Networks, PadToACapacityAndReportFaults) {
  const OwnedNetwork network = sample();
  constexpr int64_t kRoom = 200, kUsed = 120;
  const Tensor points = random_points(kUsed, 3, 4, 1), features = random_tensor({kUsed, 3}, 9);
  const Reference expected(features, points);
  const Array given = to_array(padded(features, kRoom, NAN), dtype(), device()), report = integers(Tensor({4}));
  std::vector<NetworkOutput> outputs;
  const auto fault_with = [&](const Sizes& capacity, double count, const Tensor& coordinates) {
    const Array in_use = integers(Tensor({1}, {count})),
                all = to_array(padded(coordinates, kRoom, 1e12), DType::i64, device());
    const View rooms = dense_view(capacity.data(), DType::i64, Device::cpu(), {static_cast<int64_t>(capacity.size())});
    check(run_into(network, {given, all, report, rooms, in_use}, outputs));
    return static_cast<FrameFault>(report.to_host<int32_t>()[0]);
  };
  for (const Sizes& capacity : {Sizes{1000}, expected.map_rows, Sizes{150, 130, 3}}) {
    EXPECT_EQ(fault_with(capacity, kUsed, points), FrameFault::none);
    const int64_t items = std::min(capacity.back(), kRoom);
    EXPECT_TRUE(is_close(copy_of(outputs[0].features), padded(expected.per_point, kRoom, 0), 2 * tolerance()));
    EXPECT_TRUE(is_close(copy_of(outputs[1].features), padded(expected.per_item, items, 0), 4 * tolerance()));
    EXPECT_TRUE(is_close(copy_of(outputs[2].features), expected.dense, 4 * tolerance()));
    EXPECT_EQ(to_tensor(copy_of(outputs[1].map.coordinates)).values, padded(expected.items, items, -1).values);
  }

  const auto all_are_nan = [&] {
    return std::all_of(outputs.begin(), outputs.end(), [](const NetworkOutput& output) {
      const std::vector<double> values = to_tensor(copy_of(output.features)).values;
      return std::all_of(values.begin(), values.end(), [](double value) { return std::isnan(value); });
    });
  };
  for (size_t map = 0; map < 3; ++map) {
    Sizes capacity = expected.map_rows;
    --capacity[map];
    EXPECT_EQ(fault_with(capacity, kUsed, points), FrameFault::overflow);
    EXPECT_EQ(report.to_host<int32_t>()[1 + map], expected.map_rows[map]);
    EXPECT_TRUE(all_are_nan());
  }
  EXPECT_EQ(fault_with({0}, kUsed, points), FrameFault::overflow);
  EXPECT_EQ(fault_with({kRoom}, -1, points), FrameFault::overflow);
  EXPECT_EQ(fault_with({kRoom}, kUsed + 1, points), FrameFault::bad_coordinate);
  EXPECT_EQ(fault_with({kRoom}, kUsed, random_points(kUsed, 3, 6, 1)), FrameFault::outside_dense);
  EXPECT_TRUE(all_are_nan());
}

TEST_P(Networks, ComputeEveryFunctionOfAProgram) {
  struct Case {
    const char* instruction;
    double (*function)(double, double);
  };
  const Case cases[] = {
      {"add:y", [](double x, double y) { return x + y; }},
      {"subtract:y", [](double x, double y) { return x - y; }},
      {"subtract_from:y", [](double x, double y) { return y - x; }},
      {"multiply:y", [](double x, double y) { return x * y; }},
      {"divide:y", [](double x, double y) { return x / y; }},
      {"divide_into:y", [](double x, double y) { return y / x; }},
      {"maximum:y,abs,sqrt", [](double x, double y) { return std::sqrt(std::abs(std::max(x, y))); }},
      {"minimum:y,square,log", [](double x, double y) { return std::log(std::min(x, y) * std::min(x, y)); }},
      {"exp,power:y", [](double x, double y) { return std::exp(x * y); }},
      {"leaky_relu:y", [](double x, double y) { return x < 0 ? x * y : x; }},
      {"elu:y", [](double x, double y) { return x < 0 ? y * (std::exp(x) - 1) : x; }},
      {"relu,tanh", [](double x, double) { return std::tanh(std::max(x, 0.0)); }},
      {"sigmoid", [](double x, double) { return 1 / (1 + std::exp(-x)); }},
      {"silu", [](double x, double) { return x / (1 + std::exp(-x)); }},
      {"gelu", [](double x, double) { return x / 2 * (1 + std::erf(x / std::sqrt(2))); }},
      {"softplus", [](double x, double) { return std::log(1 + std::exp(x)); }}};
  for_each_trial({}, [&](Draw& draw) {
    const int64_t rows = draw.size(20), channels = draw.one_of({1, 4, 7, 40, 1100}),
                  width = draw.one_in(3) ? 1 : channels;
    const Tensor x = random_tensor({rows, channels}, 1), y = random_tensor({width}, 2);
    NetworkWriter writer;
    writer.add("y", dtype(), {width}, to_array(y, dtype(), Device::cpu()).view().data);
    std::string graph = "input x dimension=1 coordinates=I32 channels=" + std::to_string(channels);
    const auto add_output = [&](const std::string& name, const std::string& program) {
      graph += "\npointwise " + name + " rows=points channels=" + std::to_string(channels) +
               " dtype=" + name_in_file(dtype()) + " program=load:x," + program + "\noutput " + name;
    };
    std::vector<Tensor> expected;
    for (const auto& [instruction, function] : cases) {
      add_output("v" + std::to_string(expected.size()), instruction);
      Tensor& result = expected.emplace_back(x);
      for (int64_t index = 0; index < x.count(); ++index) result[index] = function(x[index], y[index % width]);
    }
    add_output("sum", "abs fold=sum");
    add_output("max", "add:y fold=max");
    Tensor sums({rows, 1}), maxima({rows, 1}, std::vector<double>(rows, -HUGE_VAL));
    for (int64_t index = 0; index < x.count(); ++index) {
      sums[index / channels] += std::abs(x[index]);
      maxima[index / channels] = std::max(maxima[index / channels], x[index] + y[index % width]);
    }
    expected.insert(expected.end(), {sums, maxima});

    std::vector<Operand> results;
    std::vector<NetworkOutput> outputs;
    outputs.reserve(expected.size());
    for (const Tensor& tensor : expected) outputs.push_back({results.emplace_back(output(tensor.sizes))});
    check(run_into({in_memory(writer.file(graph)), device()}, {input(x), integers(Tensor({rows, 2}))}, outputs));
    for (size_t index = 0; index < expected.size(); ++index)
      EXPECT_TRUE(is_close(results[index], expected[index])) << "output " << index;
  });
}

FATOPS_TEST_EVERY_DTYPE(Networks);

class NetworkCalls : public Networks {};

TEST_P(NetworkCalls, RepeatBitForBitFromEightThreads) {
  const OwnedNetwork network = sample();
  const Array features = to_array(random_tensor({300, 3}, 1), dtype(), device()),
              points = integers(random_points(300, 3, 4, 2));
  const auto bits = [&](int threads) {
    Context context;
    context.threads = threads;
    NetworkRunner runner(network, context);
    runner({features.first_rows(10), points.first_rows(10)});  // So that its memory has to grow.
    return bytes_of(copy_of(runner({features, points})[0].features));
  };
  std::vector<std::future<std::vector<uint8_t>>> results(8);
  for (int index = 0; index < 8; ++index) results[index] = std::async(std::launch::async, bits, 1 + index % 3);
  const std::vector<uint8_t> expected = bits(1);
  for (auto& result : results) EXPECT_EQ(result.get(), expected);
}

TEST_P(NetworkCalls, NameTheWrongArgument) {
  const OwnedNetwork network = sample();
  const Array features = to_array(Tensor({5, 3}), dtype(), device()), points = integers(Tensor({5, 4})),
              one = integers(Tensor({1}));
  const Array capacity = host_table(Tensor({2}, {5, 5})), report = integers(Tensor({4}));
  std::vector<NetworkOutput> outputs;
  const auto rejects = [&](const Frame& frame, const std::string& message) {
    return is_rejected(run_into(network, frame, outputs), message);
  };
  EXPECT_TRUE(rejects({features.first_rows(4), points}, "features must have shape [5, 3], got [4, 3]"));
  EXPECT_TRUE(rejects({features, features}, "coordinates must be int32 or int64, got float32"));
  EXPECT_TRUE(rejects({features, points, {}, capacity}, "a capacity must come with a report"));
  EXPECT_TRUE(rejects({features, points, report, capacity}, "capacity must have shape [3], got [2]"));
  EXPECT_TRUE(rejects({features, points, report, {}, one}, "count must come with a capacity"));
  EXPECT_TRUE(
      rejects({features, integers(random_points(5, 3, 99, 1))}, "coordinates must lie within the dense output"));
  Tensor far({5, 4});
  far[13] = 1e12;
  EXPECT_TRUE(
      rejects({features, to_array(far, DType::i64, device())}, "must fit int32, got a value that does not in row 3"));
  const Operand short_of_rows = output({4, 5});
  outputs[0].storage = short_of_rows;
  EXPECT_TRUE(rejects({features, points}, "the rows of an output's storage must be between 5 and"));
  const Allocator empty{[](const View&, void*) -> void* { return nullptr; }};
  EXPECT_TRUE(fails_with(run_network(network.get(), {features, points}, outputs.data(), 3, empty, {}),
                         Code::out_of_memory, {"no room"}));
  EXPECT_TRUE(is_rejected(run_network(network.get(), {features, points}, outputs.data(), 2, empty, {}),
                          "the network's 3 outputs, got 2"));
}

fatops_view c_view(const View& view) {
  fatops_view result;
  std::memcpy(&result, &view, sizeof(result));
  return result;
}

TEST_P(NetworkCalls, RunThroughTheCApi) {
  const std::string file = sample_file();
  fatops_network* network = nullptr;
  fatops_network_info info{};
  info.struct_size = sizeof(info);
  const fatops_device where{static_cast<int32_t>(device().kind), device().index};
  EXPECT_EQ(fatops_load_network(nullptr, file.data(), 100, where, &network, &info, nullptr), FATOPS_INVALID_ARGUMENT);
  EXPECT_TRUE(mentions(fatops_last_error(), {"the file must be safetensors"}));
  ASSERT_EQ(fatops_load_network(nullptr, file.data(), file.size(), where, &network, &info, nullptr), FATOPS_OK);
  fatops_view form;
  ASSERT_EQ(fatops_describe_network_output(network, 1, &form), FATOPS_OK);
  EXPECT_EQ((Sizes{info.outputs, form.rank, form.sizes[0], form.sizes[1]}), (Sizes{3, 2, -1, 5}));

  const Tensor points = random_points(50, 3, 4, 1), features = random_tensor({50, 3}, 9);
  const Reference expected(features, points);
  const Array arrays[] = {to_array(features, dtype(), device()),
                          integers(points),
                          to_array(Tensor({50, 5}), dtype(), device()),
                          to_array(Tensor({50, 5}), dtype(), device()),
                          integers(Tensor({50, 4})),
                          to_array(Tensor({2, 3, 64}), dtype(), device())};
  // The caller's memory, at odd addresses. It must all come back.
  std::map<void*, Array> lent;
  fatops_context context{};
  context.struct_size = sizeof(context);
  context.state = &lent;
  context.allocate = [](void* state, fatops_device, size_t bytes) -> void* {
    const Array block(DType::u8, device(), {static_cast<int64_t>(bytes) + 1});
    return static_cast<decltype(lent)*>(state)->emplace(static_cast<char*>(block.view().data) + 1, block).first->first;
  };
  context.release = [](void* state, fatops_device, void* data) {
    EXPECT_EQ(static_cast<decltype(lent)*>(state)->erase(data), 1U);
  };
  for (const fatops_context* resources : {&context, static_cast<fatops_context*>(nullptr)}) {
    fatops_view views[std::size(arrays)];
    std::transform(std::begin(arrays), std::end(arrays), views, c_view);
    const fatops_network_output outputs[] = {{&views[2], nullptr}, {&views[3], &views[4]}, {&views[5], nullptr}};
    const fatops_frame frame{sizeof(frame), &views[0], &views[1], outputs, 3, nullptr, nullptr, 0, nullptr};
    ASSERT_EQ(fatops_run_network(network, &frame, resources), FATOPS_OK) << fatops_last_error();
    EXPECT_TRUE(lent.empty());
    EXPECT_TRUE(is_close(arrays[2], expected.per_point, tolerance()));
    EXPECT_TRUE(is_close(arrays[3].first_rows(views[3].sizes[0]), expected.per_item, tolerance()));
    EXPECT_EQ(to_tensor(arrays[4].first_rows(views[4].sizes[0])).values, expected.items.values);
  }
  EXPECT_EQ(fatops_release_network(network), FATOPS_OK);
}

FATOPS_TEST_ONE_DTYPE(NetworkCalls);

}  // namespace
}  // namespace fatops::tests
