// The workload of deformable attention. Only the value is in the case's dtype; locations and weights stay fp32.
#include <algorithm>
#include <cmath>

#include "workload.h"

namespace fatops::bench {
namespace {

constexpr float kSigmaPixels = 2;

struct Level {
  int64_t height;
  int64_t width;
  int64_t start;
};

/// One head's operands, in double precision so that they can be differentiated numerically.
struct Head {
  int64_t index;  ///< Into [N, Q, M].
  std::vector<double> locations;
  std::vector<double> weights;
};

class DeformAttn : public Workload {
 public:
  DeformAttn(const Case& item, Device device)
      : fused_(item.form == "fused"), discrete_(item.form == "discrete"), points_(item.integers("points")) {
    const std::vector<int64_t> shapes = item.integers("levels");
    const auto levels = static_cast<int64_t>(points_.size());
    int64_t pixels = 0;
    for (int64_t level = 0; level < levels; ++level) {
      levels_.push_back({shapes[2 * level], shapes[2 * level + 1], pixels});
      level_of_point_.insert(level_of_point_.end(), points_[level], levels_.back());
      pixels += shapes[2 * level] * shapes[2 * level + 1];
    }
    const int64_t batch = item.integer("batch");
    const int64_t queries = item.integer("queries");
    const int64_t heads = item.integer("heads");
    const int64_t channels = item.integer("channels");
    const bool ragged = item.form == "ragged" || item.form == "discrete";
    std::vector<int64_t> samples = {batch, queries, heads, ragged ? point_count() : levels};
    if (!ragged) samples.push_back(points_[0]);

    value_ = Tensor(item.dtype, device, {batch, pixels, heads, channels});
    grad_output_ = Tensor(item.dtype, device, {batch, queries, heads * channels});
    weights_ = Tensor(DType::f32, device, samples);
    samples.push_back(2);
    locations_ = Tensor(DType::f32, device, samples);
    references_ = Tensor(DType::f32, device, {batch, queries, 1, 2});
    for (Tensor* tensor : {&value_, &weights_, &grad_output_}) tensor->randomize(random_);
    place_references(item.flag("local"));
    place_samples(item.flag("local"));

    shapes_ = Array::from_host(shapes.data(), DType::i64, device, {levels, 2});
    Inputs inputs{{"value", value_},
                  {fused_ ? "offsets" : "locations", locations_},
                  {fused_ ? "logits" : "weights", weights_},
                  {"spatial_shapes", shapes_}};
    if (fused_) inputs.emplace_back("reference_points", references_);
    const Attributes attributes{{"points_per_level", ragged ? points_ : std::vector<int64_t>{}},
                                {"discrete", discrete_}};
    forward_ = Launch(fused_ ? "deform_attn_fused" : "deform_attn", inputs, attributes);
    inputs.emplace_back("grad_output", grad_output_);
    if (fused_) {
      inputs.emplace_back("output", forward_.output(0));
      backward_ = Launch("deform_attn_fused_backward", inputs, attributes, {"grad_reference_points"});
    } else {
      backward_ = Launch("deform_attn_backward", inputs, attributes, discrete_ ? Names{"grad_locations"} : Names{});
    }
    backward_.set_deterministic(item.flag("deterministic"));
  }

  void verify() override {
    const Tensor result = forward_.output(0).downloaded(), grad_value = backward_.output(0).downloaded();
    const Tensor grad_locations = backward_.output(1).downloaded(), grad_weights = backward_.output(2).downloaded();
    const int64_t channels = value_.size(3);
    const int64_t points = point_count();
    Agreement output;
    Agreement locations;
    Agreement weights;
    for (int sample = 0; sample < kSamples; ++sample) {
      Head head = head_at(pick(random_, weights_.count() / points));
      const int64_t channel = pick(random_, channels);
      const int64_t point = pick(random_, points);
      const int64_t coordinate = pick(random_, 2 * points);
      output.add(result.host()[head.index * channels + channel], expected(head, channel));
      weights.add(grad_weights.host()[head.index * points + point], derivative(head, head.weights[point]));
      if (discrete_) continue;
      locations.add(grad_locations.host()[head.index * 2 * points + coordinate],
                    derivative(head, head.locations[coordinate]));
    }
    output.require("output", value_.dtype());
    weights.require("the weights' gradient", value_.dtype());
    if (!discrete_) locations.require("the locations' gradient", value_.dtype());
    require_adjoint("the value's gradient", grad_output_, result, grad_value, value_);
  }

  Cost cost(bool of_backward) const override {
    const double corners = discrete_ ? 1 : 4;
    double sampled = 0;  // How many different pixels so many random corners are expected to hit.
    for (size_t level = 0; level < levels_.size(); ++level) {
      const auto area = static_cast<double>(levels_[level].height * levels_[level].width);
      sampled -= area * std::expm1(-corners * static_cast<double>(grad_output_.size(1) * points_[level]) / area);
    }
    const double bytes = value_.bytes() * sampled / static_cast<double>(value_.size(1)) + grad_output_.bytes() +
                         locations_.bytes() + weights_.bytes();
    const double flop = 2 * corners * static_cast<double>(weights_.count() * value_.size(3));
    if (!of_backward) return {bytes, flop};
    return {bytes + value_.bytes() + weights_.bytes() + (discrete_ ? 0 : locations_.bytes()), 2 * flop};
  }

 private:
  int64_t point_count() const { return static_cast<int64_t>(level_of_point_.size()); }

  /// If `local`, each query is at the centre of its own pixel, as in an encoder.
  void place_references(bool local) {
    std::vector<float> centres;
    for (const Level& level : levels_) {
      for (int64_t row = 0; row < level.height; ++row) {
        for (int64_t column = 0; column < level.width; ++column) {
          centres.push_back((static_cast<float>(column) + 0.5F) / static_cast<float>(level.width));
          centres.push_back((static_cast<float>(row) + 0.5F) / static_cast<float>(level.height));
        }
      }
    }
    std::vector<float> references(static_cast<size_t>(references_.count()));
    for (size_t index = 0; index < references.size(); ++index) {
      references[index] = local ? centres[index % centres.size()] : std::uniform_real_distribution<float>()(random_);
    }
    references_.fill(references);
  }

  void place_samples(bool local) {
    std::normal_distribution<float> offsets(0, kSigmaPixels);
    std::vector<float> values(static_cast<size_t>(locations_.count()));
    for (int64_t index = 0; index < locations_.count(); ++index) {
      if (fused_) {
        values[index] = offsets(random_);
      } else if (local) {
        const int64_t points = point_count();
        values[index] = static_cast<float>(located(index / (2 * points), index % (2 * points), offsets(random_)));
      } else {
        values[index] = std::uniform_real_distribution<float>()(random_);
      }
    }
    locations_.fill(values);
  }

  /// One of a head's 2 T coordinates, `offset` pixels from its query's reference point.
  double located(int64_t head, int64_t coordinate, double offset) const {
    const Level& level = level_of_point_[coordinate / 2];
    const auto extent = static_cast<double>(coordinate % 2 == 0 ? level.width : level.height);
    return references_.host()[head / value_.size(2) * 2 + coordinate % 2] + offset / extent;
  }

  Head head_at(int64_t index) const {
    const auto locations = locations_.host().begin() + index * 2 * point_count();
    const auto weights = weights_.host().begin() + index * point_count();
    return {index, {locations, locations + 2 * point_count()}, {weights, weights + point_count()}};
  }

  double sampled(const Head& head, int64_t point, int64_t channel) const {
    const Level& level = level_of_point_[point];
    const auto position = [&](int64_t coordinate, int64_t size) {
      const double given = head.locations[coordinate];
      return (fused_ ? located(head.index, coordinate, given) : given) * static_cast<double>(size);
    };
    const auto pixel = [&](int64_t y, int64_t x) {
      if (y < 0 || y >= level.height || x < 0 || x >= level.width) return 0.0;
      const int64_t heads = value_.size(2);
      return value_.at(head.index / heads / grad_output_.size(1), level.start + y * level.width + x, head.index % heads,
                       channel);
    };
    const double x = position(2 * point, level.width);
    const double y = position(2 * point + 1, level.height);
    if (discrete_) {
      return pixel(std::min<int64_t>(std::llround(y), level.height - 1),
                   std::min<int64_t>(std::llround(x), level.width - 1));
    }
    const auto left = static_cast<int64_t>(std::floor(x - 0.5));
    const auto top = static_cast<int64_t>(std::floor(y - 0.5));
    const double across = x - 0.5 - static_cast<double>(left);
    const double down = y - 0.5 - static_cast<double>(top);
    return (1 - down) * ((1 - across) * pixel(top, left) + across * pixel(top, left + 1)) +
           down * ((1 - across) * pixel(top + 1, left) + across * pixel(top + 1, left + 1));
  }

  double expected(const Head& head, int64_t channel) const {
    double sum = 0;
    double total_weight = 0;
    for (int64_t point = 0; point < point_count(); ++point) {
      const double weight = fused_ ? std::exp(head.weights[point]) : head.weights[point];
      sum += weight * sampled(head, point, channel);
      total_weight += weight;
    }
    return fused_ ? sum / total_weight : sum;
  }

  /// The derivative of <grad_output, output> by `operand`, which is an element of `head`.
  double derivative(const Head& head, double& operand) const {
    constexpr double kStep = 1e-8;
    const double original = operand;
    double difference = 0;
    for (const double sign : {1.0, -1.0}) {
      operand = original + sign * kStep;
      for (int64_t channel = 0; channel < value_.size(3); ++channel) {
        difference += sign * grad_output_.host()[head.index * value_.size(3) + channel] * expected(head, channel);
      }
    }
    operand = original;
    return difference / (2 * kStep);
  }

  Random random_ = repeatable_random();
  bool fused_, discrete_;
  std::vector<int64_t> points_;
  std::vector<Level> levels_;
  std::vector<Level> level_of_point_;
  Array shapes_;
  Tensor value_, locations_, weights_, references_, grad_output_;
};

const Family kDeformAttn("deform_attn", make_workload<DeformAttn>);

}  // namespace
}  // namespace fatops::bench
