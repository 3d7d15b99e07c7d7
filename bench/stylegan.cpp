// The workloads of bias_act and upfirdn2d.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "workload.h"

namespace fatops::bench {
namespace {

/// Leaky ReLU with a clamp. The backward pass includes the bias gradient.
class BiasAct : public Workload {
 public:
  BiasAct(const Case& item, Device device) : clamp_(item.number("clamp")) {
    const std::vector<int64_t> shape = item.integers("shape");
    for (Tensor* tensor : {&x_, &grad_y_}) *tensor = Tensor(item.dtype, device, shape, item.flag("channels_last"));
    bias_ = Tensor(item.dtype, device, {shape[1]});
    for (Tensor* tensor : {&x_, &bias_, &grad_y_}) tensor->randomize(random_);
    Attributes attributes{{"act", "lrelu"}, {"alpha", kSlope}, {"gain", M_SQRT2}, {"clamp", clamp_}};
    forward_ = Launch("bias_act_with_pieces", {{"x", x_}, {"b", bias_}}, attributes);
    attributes.insert(attributes.end(), {{"channels_last", item.flag("channels_last")}, {"bias_dtype", item.dtype}});
    backward_ = Launch("bias_act_backward", {{"grad", grad_y_}, {"pieces", forward_.output(1)}}, attributes);
  }

  void verify() override {
    const Tensor y = forward_.output(0).downloaded();
    const Tensor grad_x = backward_.output(0).downloaded(), grad_bias = backward_.output(1).downloaded();
    const int64_t channel_stride = static_cast<const View&>(x_).strides[1];
    Agreement output;
    Agreement gradient;
    std::vector<double> sums(bias_.host().size());
    for (int64_t index = 0; index < x_.count(); ++index) {
      const int64_t channel = index / channel_stride % bias_.count();
      const double input = double{x_.host()[index]} + bias_.host()[channel];
      const double slope = M_SQRT2 * (input > 0 ? 1 : kSlope);
      const double grad = std::abs(input * slope) < clamp_ ? slope * grad_y_.host()[index] : 0;
      output.add(y.host()[index], std::clamp(input * slope, -clamp_, clamp_));
      gradient.add(grad_x.host()[index], grad);
      sums[channel] += grad;
    }
    Agreement bias_gradient;
    for (size_t channel = 0; channel < sums.size(); ++channel) {
      bias_gradient.add(grad_bias.host()[channel], sums[channel]);
    }
    output.require("y", x_.dtype());
    gradient.require("grad_x", x_.dtype());
    bias_gradient.require("grad_bias", x_.dtype());
  }

  Cost cost(bool of_backward) const override {
    return {(of_backward ? 3 : 2) * x_.bytes(), 3 * static_cast<double>(x_.count())};
  }

 private:
  static constexpr double kSlope = 0.2;

  Random random_ = repeatable_random();
  double clamp_;
  Tensor x_, bias_, grad_y_;
};

class Upfirdn2d : public Workload {
 public:
  Upfirdn2d(const Case& item, Device device) : item_(item), taps_(item.numbers.at("filter")) {
    const double sum = std::accumulate(taps_.begin(), taps_.end(), 0.0);
    for (double& tap : taps_) tap /= sum;
    filter_ = make_filter(device);
    x_ = Tensor(item.dtype, device, item.integers("shape"), item.flag("channels_last"));
    Attributes attributes{{"up", item.integer("up")},
                          {"down", item.integer("down")},
                          {"padding", item.padding()},
                          {"flip_filter", item.flag("flip_filter")},
                          {"gain", item.number("gain")}};
    forward_ = Launch("upfirdn2d", {{"x", x_}, {"f", filter_}}, attributes);
    grad_y_ = Tensor::like(forward_.output(0));
    attributes.emplace_back("input_size", std::vector{x_.size(2), x_.size(3)});
    backward_ = Launch("upfirdn2d_backward", {{"grad_y", grad_y_}, {"f", filter_}}, attributes);
    for (Tensor* tensor : {&x_, &grad_y_}) tensor->randomize(random_);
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
    require_adjoint("grad_x", grad_y_, y, backward_.output(0).downloaded(), x_);
  }

  Cost cost(bool /*of_backward*/) const override {
    // Every filter here has rank one, so a pass along the rows and one along the columns are enough.
    const int64_t filtered = x_.count() / x_.size(3) * grad_y_.size(3) + grad_y_.count();
    return {x_.bytes() + grad_y_.bytes(), 2.0 * static_cast<double>(filtered * tap_count()) / item_.number("up")};
  }

 private:
  int64_t tap_count() const { return static_cast<int64_t>(taps_.size()); }

  /// As StyleGAN makes it: 1-D from 8 taps on, and otherwise the outer product.
  Tensor make_filter(Device device) const {
    if (tap_count() >= 8) return Tensor(DType::f32, device, {tap_count()}).fill({taps_.begin(), taps_.end()});
    std::vector<float> products;
    for (const double row : taps_) {
      for (const double column : taps_) products.push_back(static_cast<float>(row * column));
    }
    return Tensor(DType::f32, device, {tap_count(), tap_count()}).fill(products);
  }

  double expected(int64_t n, int64_t c, int64_t row, int64_t column) const {
    const int64_t up = item_.integer("up"), down = item_.integer("down"), before = item_.integer("padding");
    const bool flipped = item_.flag("flip_filter");
    const auto source = [&](int64_t output, int64_t tap, int64_t size) {
      const int64_t upsampled = output * down + tap - before;
      return upsampled >= 0 && upsampled % up == 0 && upsampled / up < size ? upsampled / up : -1;
    };
    const auto weight = [&](int64_t tap) { return taps_[flipped ? tap : tap_count() - 1 - tap]; };
    double sum = 0;
    for (int64_t a = 0; a < tap_count(); ++a) {
      for (int64_t b = 0; b < tap_count(); ++b) {
        const int64_t y = source(row, a, x_.size(2));
        const int64_t x = source(column, b, x_.size(3));
        if (y >= 0 && x >= 0) sum += weight(a) * weight(b) * x_.at(n, c, y, x);
      }
    }
    return item_.number("gain") * sum;
  }

  Random random_ = repeatable_random();
  Case item_;
  std::vector<double> taps_;
  Tensor x_, filter_, grad_y_;
};

const Family kBiasAct("bias_act", make_workload<BiasAct>);
const Family kUpfirdn2d("upfirdn2d", make_workload<Upfirdn2d>);

}  // namespace
}  // namespace fatops::bench
