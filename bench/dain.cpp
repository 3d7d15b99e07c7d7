// The workloads of flow projection, filter interpolation and correlation.
#include <algorithm>
#include <array>
#include <cmath>

#include "workload.h"

namespace fatops::bench {
namespace {

using Sizes = std::vector<int64_t>;

Sizes with_channels(Sizes shape, int64_t channels) {
  shape[1] = channels;
  return shape;
}

/// A random element of a 4-D array.
std::array<int64_t, 4> pick_element(Random& random, const Tensor& tensor) {
  return {pick(random, tensor.size(0)), pick(random, tensor.size(1)), pick(random, tensor.size(2)),
          pick(random, tensor.size(3))};
}

/// The flows of python/fatops/bench/dain.py, in 64ths of a pixel, which fp16 holds and every position adds exactly.
Tensor make_flow(const Case& item, DType dtype, Device device) {
  const Sizes shape = with_channels(item.integers("shape"), 2);
  std::vector<float> values;
  for (int64_t plane = 0; plane < 2 * shape[0]; ++plane) {
    for (int y = 0; y < shape[2]; ++y) {
      for (int x = 0; x < shape[3]; ++x) {
        double flow = plane % 2 == 0 ? 12 * std::sin(x / 240.0 + y / 330.0) : 8 * std::cos(x / 310.0 - y / 190.0);
        if (item.form == "objects" && x % 400 >= 30 && x % 400 < 180 && y % 300 >= 20 && y % 300 < 170) {
          flow += plane % 2 == 0 ? 16 : -12;
        }
        if (item.form == "holes" && (y * shape[3] + x) % 10007 != 0) flow = 2 * static_cast<double>(shape[3]);
        values.push_back(static_cast<float>(std::round(64 * flow) / 64));
      }
    }
  }
  return std::move(Tensor(dtype, device, shape).fill(values));
}

struct Landing {
  double x;
  double y;
  bool inside;

  Landing(const Tensor& flow, int64_t n, int64_t row, int64_t column)
      : x(static_cast<double>(column) + flow.at(n, 0, row, column)),
        y(static_cast<double>(row) + flow.at(n, 1, row, column)),
        inside(x >= 0 && y >= 0 && x <= static_cast<double>(flow.size(3) - 1) &&
               y <= static_cast<double>(flow.size(2) - 1)) {}

  /// The pixel `down` and `right` of the one before the landing, clamped to the frame.
  std::array<int64_t, 2> neighbor(const Tensor& flow, int64_t down, int64_t right) const {
    return {std::clamp<int64_t>(static_cast<int64_t>(y) + down, 0, flow.size(2) - 1),
            std::clamp<int64_t>(static_cast<int64_t>(x) + right, 0, flow.size(3) - 1)};
  }
};

/// With hole filling.
class FlowProjection : public Workload {
 public:
  FlowProjection(const Case& item, Device device)
      : flow_(make_flow(item, item.dtype, device)), grad_output_(Tensor::like(flow_)) {
    grad_output_.randomize(random_);
    if (item.flag("weighted")) {
      weight_ = Tensor(item.dtype, device, with_channels(item.integers("shape"), 1));
      std::vector<float> weights(weight_.count());
      for (float& weight : weights) weight = static_cast<float>(13 + pick(random_, 128)) / 128;
      weight_.fill(weights);
    }
    forward_ = Launch("flow_projection", {{"flow", flow_}, {"weight", weight_}}, {{"fill_holes", true}});
    backward_ = Launch("flow_projection_backward",
                       {{"grad_output", grad_output_},
                        {"flow", flow_},
                        {"weight", weight_},
                        {"output", forward_.output(0)},
                        {"count", forward_.output(1)}},
                       {}, item.form == "holes" ? Names{"grad_weight"} : Names{});
  }

  void verify() override {
    const Tensor projected = forward_.output(0).downloaded(), counted = forward_.output(1).downloaded();
    const Tensor grad_flow = backward_.output(0).downloaded();
    const int64_t area = flow_.size(2) * flow_.size(3);
    std::vector<double> sums(flow_.count());
    std::vector<double> counts(counted.count());
    Agreement gradient;
    for (int64_t source = 0; source < counted.count(); ++source) {
      const int64_t n = source / area, y = source % area / flow_.size(3), x = source % flow_.size(3);
      const Landing landing(flow_, n, y, x);
      const double weight = weight_.count() > 0 ? weight_.host()[source] : 1;
      for (const int64_t axis : {0, 1}) {
        double grad = 0;
        for (int corner = 0; landing.inside && corner < 4; ++corner) {
          const auto [row, column] = landing.neighbor(flow_, corner / 2, corner % 2);
          sums[(2 * n + axis) * area + row * flow_.size(3) + column] -= weight * flow_.at(n, axis, y, x);
          if (axis == 0) counts[n * area + row * flow_.size(3) + column] += weight;
          grad -= weight * grad_output_.at(n, axis, row, column) / counted.at(n, 0, row, column);
        }
        gradient.add(grad_flow.at(n, axis, y, x), grad);
      }
    }
    Agreement output;
    for (int64_t index = 0; index < projected.count(); ++index) {
      const double count = counts[index / (2 * area) * area + index % area];
      if (count > 0) output.add(projected.host()[index], sums[index] / count);
    }
    output.require("output", flow_.dtype());
    gradient.require("grad_flow", flow_.dtype());
  }

  Cost cost(bool of_backward) const override {
    return {2 * flow_.bytes() + weight_.bytes() + (of_backward ? flow_.bytes() + backward_.output(1).bytes() : 0),
            8 * static_cast<double>(flow_.count())};
  }

 private:
  Random random_ = repeatable_random();
  Tensor flow_, weight_, grad_output_;
};

/// With 4 x 4 filters and an fp32 flow.
class FilterInterpolation : public Workload {
 public:
  FilterInterpolation(const Case& item, Device device) : flow_(make_flow(item, DType::f32, device)) {
    const Sizes shape = item.integers("shape");
    for (Tensor* tensor : {&image_, &grad_output_}) *tensor = Tensor(item.dtype, device, shape);
    filter_ = Tensor(item.dtype, device, with_channels(shape, 16));
    for (Tensor* tensor : {&image_, &filter_, &grad_output_}) tensor->randomize(random_);
    Inputs inputs{{"image", image_}, {"flow", flow_}, {"filter", filter_}};
    forward_ = Launch("filter_interpolation", inputs);
    inputs.emplace_back("grad_output", grad_output_);
    backward_ = Launch("filter_interpolation_backward", inputs, {},
                       item.flag("image_only") ? Names{"grad_flow", "grad_filter"} : Names{});
  }

  void verify() override {
    const Tensor result = forward_.output(0).downloaded();
    Agreement output;
    for (int sample = 0; sample < kSamples; ++sample) {
      const auto [n, c, y, x] = pick_element(random_, result);
      output.add(result.at(n, c, y, x), expected(n, c, y, x));
    }
    output.require("output", image_.dtype());
    require_adjoint("grad_image", grad_output_, result, backward_.output(0).downloaded(), image_);
  }

  Cost cost(bool of_backward) const override {
    const double operands = image_.bytes() + flow_.bytes() + filter_.bytes();
    const double times = of_backward && backward_.output(1).count() > 0 ? 2 : 1;
    return {times * operands + image_.bytes(), times * 32 * static_cast<double>(image_.count())};
  }

 private:
  double expected(int64_t n, int64_t c, int64_t y, int64_t x) const {
    const Landing landing(flow_, n, y, x);
    if (!landing.inside || 2 * std::abs(flow_.at(n, 0, y, x)) >= static_cast<double>(flow_.size(3)) ||
        2 * std::abs(flow_.at(n, 1, y, x)) >= static_cast<double>(flow_.size(2))) {
      return image_.at(n, c, y, x);
    }
    const auto share = [](double position, int tap) { return std::abs(std::fmod(position, 1) - (tap < 2 ? 1 : 0)); };
    double sum = 0;
    for (int tap = 0; tap < 16; ++tap) {
      const auto [row, column] = landing.neighbor(flow_, tap / 4 - 1, tap % 4 - 1);
      sum += share(landing.y, tap / 4) * share(landing.x, tap % 4) * filter_.at(n, tap, y, x) *
             image_.at(n, c, row, column);
    }
    return sum;
  }

  Random random_ = repeatable_random();
  Tensor flow_, image_, filter_, grad_output_;
};

class Correlation : public Workload {
 public:
  Correlation(const Case& item, Device device)
      : reach_(item.integer("max_displacement")), stride2_(item.integer("stride2")) {
    for (Tensor* tensor : {&a_, &b_}) *tensor = Tensor(item.dtype, device, item.integers("shape"));
    const Attributes attributes{{"max_displacement", reach_}, {"stride2", stride2_}};
    forward_ = Launch("correlation", {{"a", a_}, {"b", b_}}, attributes);
    grad_output_ = Tensor::like(forward_.output(0));
    backward_ = Launch("correlation_backward", {{"grad_output", grad_output_}, {"a", a_}, {"b", b_}}, attributes);
    for (Tensor* tensor : {&a_, &b_, &grad_output_}) tensor->randomize(random_);
  }

  void verify() override {
    const Tensor result = forward_.output(0).downloaded();
    const int64_t radius = reach_ / stride2_;
    Agreement output;
    for (int sample = 0; sample < kSamples; ++sample) {
      const auto [n, plane, y, x] = pick_element(random_, result);
      const int64_t row = y + (plane / (2 * radius + 1) - radius) * stride2_;
      const int64_t column = x + (plane % (2 * radius + 1) - radius) * stride2_;
      const bool inside = row >= 0 && row < b_.size(2) && column >= 0 && column < b_.size(3);
      double sum = 0;
      for (int64_t c = 0; inside && c < a_.size(1); ++c) sum += a_.at(n, c, y, x) * b_.at(n, c, row, column);
      output.add(result.at(n, plane, y, x), sum / static_cast<double>(a_.size(1)));
    }
    output.require("output", a_.dtype());
    require_adjoint("grad_a", grad_output_, result, backward_.output(0).downloaded(), a_);
    require_adjoint("grad_b", grad_output_, result, backward_.output(1).downloaded(), b_);
  }

  Cost cost(bool of_backward) const override {
    const double times = of_backward ? 2 : 1;
    return {times * 2 * a_.bytes() + grad_output_.bytes(),
            times * 2 * static_cast<double>(grad_output_.count() * a_.size(1))};
  }

 private:
  Random random_ = repeatable_random();
  int64_t reach_, stride2_;
  Tensor a_, b_, grad_output_;
};

const Family kFlowProjection("flow_projection", make_workload<FlowProjection>);
const Family kFilterInterpolation("filter_interpolation", make_workload<FilterInterpolation>);
const Family kCorrelation("correlation", make_workload<Correlation>);

}  // namespace
}  // namespace fatops::bench
