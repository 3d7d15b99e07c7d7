#include <algorithm>

#include "fixture.h"
#include "flows.h"

namespace fatops::tests {
namespace {

// Operands with the reference's results.
struct Example {
  Tensor flow, weight, grad_output;
  Tensor output, filled, count, grad_flow, grad_weight;
  int64_t height, width, area;

  // Changes the operands before the reference sees them.
  using Edit = std::function<void(Example&)>;

  explicit Example(const Tensor& given, const Edit& edit = {})
      : flow(given),
        weight(random_tensor({flow.sizes[0], 1, flow.sizes[2], flow.sizes[3]}, 1, 0.25, 2)),
        grad_output(random_tensor(flow.sizes, 2)),
        output(flow.sizes),
        count(weight.sizes),
        grad_flow(flow.sizes),
        grad_weight(weight.sizes),
        height(flow.sizes[2]),
        width(flow.sizes[3]),
        area(height * width) {
    if (edit) edit(*this);
    for_each_hit([&](int64_t source, int64_t target) { count[target] += weight[source]; });
    for_each_hit([&](int64_t source, int64_t target) {
      for (const int axis : {0, 1}) output[at(target, axis)] -= weight[source] * flow[at(source, axis)] / count[target];
    });
    for_each_hit([&](int64_t source, int64_t target) {
      for (const int axis : {0, 1}) {
        const double grad = grad_output[at(target, axis)] / count[target];
        grad_flow[at(source, axis)] -= grad * weight[source];
        grad_weight[source] -= grad * (flow[at(source, axis)] + output[at(target, axis)]);
      }
    });
    filled = output;
    for (int64_t index = 0; index < count.count(); ++index) {
      if (count[index] == 0) fill(index);
    }
  }

  // From an index into [N, H, W] to one into [N, 2, H, W].
  int64_t at(int64_t index, int axis) const { return index + (index / area + axis) * area; }

  void for_each_hit(const std::function<void(int64_t, int64_t)>& body) const {
    for (int64_t source = 0; source < count.count(); ++source) {
      const Move move(flow, source);
      for (int corner = 0; move.inside && corner < 4; ++corner) {
        const int64_t row = std::min(static_cast<int64_t>(move.y) + corner / 2, height - 1);
        const int64_t column = std::min(static_cast<int64_t>(move.x) + corner % 2, width - 1);
        body(source, move.item * area + row * width + column);
      }
    }
  }

  void fill(int64_t hole) {
    const int64_t x = hole % width, y = hole % area / width;
    std::vector<int64_t> found;
    for (const auto& [step, room] :
         {std::pair<int64_t, int64_t>{-1, x}, {1, width - 1 - x}, {-width, y}, {width, height - 1 - y}}) {
      int64_t distance = 1;
      while (distance <= room && count[hole + distance * step] == 0) ++distance;
      if (distance <= room) found.push_back(hole + distance * step);
    }
    for (const int64_t other : found) {
      for (const int axis : {0, 1})
        filled[at(hole, axis)] += output[at(other, axis)] / static_cast<double>(found.size());
    }
  }
};

class FlowProjection : public TargetTest {
 protected:
  static DType sums_dtype() { return dtype() == DType::f64 ? DType::f64 : DType::f32; }

  void expect_matches_reference(const Tensor& flow, const Example::Edit& edit = {}) {
    SCOPED_TRACE(testing::PrintToString(flow.sizes));
    const Example example(flow, edit);
    const Operand flows = input(example.flow), weights = input(example.weight);
    const Operand exact = output(flow.sizes, sums_dtype()), filled = output(flow.sizes);
    const Operand count = output(example.count.sizes, sums_dtype());
    const Operand grad_flow = output(flow.sizes), grad_weight = output(example.count.sizes);
    const FlowProjectionInputs inputs{flows, weights};
    run(flow_projection, inputs, true, FlowProjectionResults{filled, {}});
    run(flow_projection, inputs, false, FlowProjectionResults{exact, count});
    run(flow_projection_backward, inputs, FlowProjectionResults{exact, count}, input(example.grad_output),
        FlowProjectionGradients{grad_flow, grad_weight});
    EXPECT_TRUE(is_close(filled, example.filled));
    EXPECT_TRUE(is_close(exact, example.output));
    EXPECT_TRUE(is_close(count, example.count));
    EXPECT_TRUE(is_close(grad_flow, example.grad_flow));
    EXPECT_TRUE(is_close(grad_weight, example.grad_weight));
  }
};

TEST_P(FlowProjection, MatchesTheReference) {
  for_each_variant({"small_frames"}, [&] {
    for (const Motion motion : {Motion::smooth, Motion::scattered, Motion::converging}) {
      expect_matches_reference(make_flow({2, 2, 37, 70}, motion));
    }
  });
}

TEST_P(FlowProjection, NanAndInfinityReachOnlyWhatDependsOnThem) {
  for (const bool deterministic : {false, true}) {
    run.context.deterministic = deterministic;
    expect_matches_reference(make_flow({2, 2, 37, 40}, Motion::rough), [](Example& example) {
      put_non_finite(example.flow, 1);
      for (int64_t index = 0; index < example.weight.count(); index += 333) {
        example.weight[index] = index % 2 == 0 ? INFINITY : NAN;
        example.grad_output[2 * index + 100] = NAN;
      }
    });
  }
}

TEST_P(FlowProjection, HitsTheLastRowAndColumnTwice) {
  const Operand count = output({1, 1, 2, 2});
  run(flow_projection, FlowProjectionInputs{input(Tensor({1, 2, 2, 2})), {}}, false,
      FlowProjectionResults{output({1, 2, 2, 2}), count});
  EXPECT_TRUE(is_close(count, {{1, 1, 2, 2}, {1, 3, 3, 9}}));
}

// The lines are longer than the 32 tiles that a warp links at once.
TEST_P(FlowProjection, FillsHolesFromAnyDistance) {
  for (const bool wide : {true, false}) {
    Tensor flow(wide ? Sizes{1, 2, 3, 2200} : Sizes{1, 2, 2200, 3});
    std::fill(flow.values.begin(), flow.values.end(), NAN);
    for (const int64_t place : {40, 2150, 2151}) {
      const int64_t pixel = wide ? place : place * 3;
      flow[pixel] = flow[6600 + pixel] = static_cast<double>(place % 7) / 8;
    }
    expect_matches_reference(flow);
  }
}

TEST_P(FlowProjection, RepeatsItsBitsOnRequest) {
  const Example example(make_flow({2, 2, 33, 40}, Motion::rough));
  const Operand flow = input(example.flow), weight = input(example.weight);
  const Operand first = output(example.flow.sizes), second = output(example.flow.sizes);
  run.context.deterministic = true;
  run(flow_projection, FlowProjectionInputs{flow, weight}, true, FlowProjectionResults{first, {}});
  run(flow_projection, FlowProjectionInputs{flow, weight}, true, FlowProjectionResults{second, {}});
  EXPECT_TRUE(is_close(first, example.filled));
  EXPECT_EQ(to_tensor(first).values, to_tensor(second).values);
}

TEST_P(FlowProjection, TakesStridedViews) {
  const Example example(make_flow({2, 2, 6, 7}, Motion::rough));
  const Operand flow = input(reversed_axes(example.flow)), weight = input(reversed_axes(example.weight));
  const Operand filled = output(reversed_axes(example.flow).sizes);
  run(flow_projection, FlowProjectionInputs{reversed_axes(flow), reversed_axes(weight)}, true,
      FlowProjectionResults{reversed_axes(filled), {}});
  EXPECT_TRUE(is_close(filled, reversed_axes(example.filled)));
}

TEST_P(FlowProjection, MatchesOnRandomProblems) {
  for_each_trial({"small_frames"}, [&](Draw& draw) {
    const Sizes sizes{draw.between(1, 3), 2, draw.size(70), draw.size(70)};
    expect_matches_reference(make_flow(sizes, any_motion(draw)));
  });
}

TEST_P(FlowProjection, TakesAsManyPixelsAsAnIntCounts) {
  const Operand item = output({1, 2, 32, 32});
  Context context;
  context.size_only = true;
  const auto with_batch = [&](int64_t batch) {
    View flow = item;
    flow.sizes[0] = batch;
    return flow_projection({flow, {}}, true, {flow, {}}, context);
  };
  EXPECT_GT(with_batch((1 << 21) - 1).workspace_bytes, size_t{16} * INT32_MAX);
  EXPECT_TRUE(is_rejected(with_batch(1 << 21), "flow must have at most 2147483647 pixels over its batch"));
}

TEST_P(FlowProjection, NamesTheWrongArgument) {
  const Operand flow = output({1, 2, 4, 5}), plane = output({1, 1, 4, 5});
  EXPECT_TRUE(is_rejected(flow_projection({plane, {}}, false, {flow, {}}, {}), "flow must have shape [any, 2, any"));
  EXPECT_TRUE(is_rejected(flow_projection({flow, flow}, false, {flow, {}}, {}), "weight must have shape [1, 1, 4, 5]"));
  EXPECT_TRUE(is_rejected(flow_projection_backward({flow, {}}, {}, flow, {flow, {}}, {}), "count must be an array"));
  EXPECT_TRUE(is_rejected(flow_projection_backward({flow, plane}, {{}, plane}, flow, {{}, plane}, {}),
                          "output must be an array"));
}

FATOPS_TEST_EVERY_DTYPE(FlowProjection);

}  // namespace
}  // namespace fatops::tests
