// The workload of filtered_lrelu.
#include <algorithm>
#include <cmath>

#include "workload.h"

namespace fatops::bench {
namespace {

/// A square filter that is symmetric, so that its direction does not matter.
struct Filter {
  std::vector<double> values;
  bool separable;
  int64_t taps;
  Tensor tensor;

  Filter(const std::vector<double>& numbers, Device device)
      : values(numbers),
        separable(numbers.size() <= kLongestSeparable),
        taps(std::lround(std::pow(static_cast<double>(numbers.size()), separable ? 1 : 0.5))),
        tensor(DType::f32, device, std::vector<int64_t>(separable ? 1 : 2, taps)) {
    tensor.fill({values.begin(), values.end()});
  }

  double at(int64_t row, int64_t column) const {
    return separable ? values[row] * values[column] : values[row * taps + column];
  }

  static constexpr size_t kLongestSeparable = 24;
};

/// The forward pass records the pieces, and the backward pass includes the bias gradient.
class FilteredLrelu : public Workload {
 public:
  FilteredLrelu(const Case& item, Device device)
      : up_factor_(item.integer("up")),
        down_factor_(item.integer("down")),
        padding_(item.padding()),
        clamp_(item.number("clamp")),
        up_(item.numbers.at("up_filter"), device),
        down_(item.numbers.at("down_filter"), device),
        x_(item.dtype, device, item.integers("shape")),
        bias_(item.dtype, device, {x_.size(1)}) {
    Attributes attributes{{"up", up_factor_}, {"down", down_factor_}, {"padding", padding_},
                          {"gain", M_SQRT2},  {"slope", kSlope},      {"clamp", clamp_}};
    forward_ = Launch("filtered_lrelu_with_pieces", {{"x", x_}, {"b", bias_}, {"fu", up_.tensor}, {"fd", down_.tensor}},
                      attributes);
    grad_y_ = Tensor::like(forward_.output(0));
    attributes.insert(attributes.end(),
                      {{"input_size", std::vector{x_.size(2), x_.size(3)}}, {"bias_dtype", item.dtype}});
    backward_ = Launch("filtered_lrelu_backward",
                       {{"grad_y", grad_y_}, {"fu", up_.tensor}, {"fd", down_.tensor}, {"pieces", forward_.output(1)}},
                       attributes);
    for (Tensor* tensor : {&x_, &bias_, &grad_y_}) tensor->randomize(random_);
  }

  void verify() override {
    const Tensor y = forward_.output(0).downloaded();
    Agreement output;
    for (int sample = 0; sample < kSamples; ++sample) {
      const int64_t n = pick(random_, y.size(0));
      const int64_t c = pick(random_, y.size(1));
      const int64_t row = pick(random_, y.size(2));
      const int64_t column = pick(random_, y.size(3));
      output.add(y.at(n, c, row, column), expected(n, c, row, column));
    }
    output.require("y", x_.dtype());

    // With no bias and no sample at the clamp, y is x times the pieces' slopes, and so is linear in x.
    forward_.set_input("b", {});
    forward();
    forward_.set_input("b", bias_);
    backward();
    const Tensor grad_x = backward_.output(0).downloaded(), grad_bias = backward_.output(1).downloaded();
    require_adjoint("grad_x", grad_y_, forward_.output(0).downloaded(), grad_x, x_);
    std::vector<double> sums(bias_.count());
    for (int64_t index = 0; index < x_.count(); ++index)
      sums[index / (x_.size(2) * x_.size(3)) % x_.size(1)] += grad_x.host()[index];
    Agreement bias_gradient;
    for (size_t channel = 0; channel < sums.size(); ++channel)
      bias_gradient.add(grad_bias.host()[channel], sums[channel]);
    bias_gradient.require("grad_bias", x_.dtype());
  }

  Cost cost(bool /*of_backward*/) const override {
    const int64_t side = x_.size(2), out = grad_y_.size(2);
    const int64_t samples = side * up_factor_ + padding_[0] + padding_[1] - up_.taps + 1;
    const int64_t downsampled = out * (down_.separable ? samples + out : out);
    const int64_t terms = samples * (side + samples) * up_.taps / up_factor_ + downsampled * down_.tensor.count();
    return {x_.bytes() + grad_y_.bytes(), 2 * static_cast<double>(x_.size(0) * x_.size(1) * terms)};
  }

 private:
  static constexpr double kSlope = 0.2;

  double activated(int64_t n, int64_t c, int64_t row, int64_t column) const {
    double sum = 0;
    for (int64_t tap = 0; tap < up_.taps * up_.taps; ++tap) {
      const int64_t y = row + tap / up_.taps - padding_[2];
      const int64_t x = column + tap % up_.taps - padding_[0];
      if (std::min(y, x) < 0 || std::max(y, x) >= x_.size(2) * up_factor_ || y % up_factor_ != 0 || x % up_factor_ != 0)
        continue;
      sum += up_.at(tap / up_.taps, tap % up_.taps) * (x_.at(n, c, y / up_factor_, x / up_factor_) + bias_.host()[c]);
    }
    sum *= M_SQRT2 * up_factor_ * up_factor_ * (sum < 0 ? kSlope : 1);
    return std::clamp(sum, -clamp_, clamp_);
  }

  double expected(int64_t n, int64_t c, int64_t row, int64_t column) const {
    double sum = 0;
    for (int64_t a = 0; a < down_.taps; ++a) {
      for (int64_t b = 0; b < down_.taps; ++b)
        sum += down_.at(a, b) * activated(n, c, row * down_factor_ + a, column * down_factor_ + b);
    }
    return sum;
  }

  Random random_ = repeatable_random();
  int32_t up_factor_, down_factor_;
  std::vector<int64_t> padding_;
  double clamp_;
  Filter up_, down_;
  Tensor x_, bias_, grad_y_;
};

const Family kFilteredLrelu("filtered_lrelu", make_workload<FilteredLrelu>);

}  // namespace
}  // namespace fatops::bench
