#include "core/description.h"

#include "fatops/upfirdn2d.h"
#include "upfirdn2d/limits.h"

namespace fatops::detail {
namespace {

using namespace resample;

Upfirdn2dParams params_of(const Arguments& call) {
  const auto& [up, down, padding, flip_filter, gain] = call.attributes<5>();
  return {{up.as(0), down.as(0), padding.as(0), padding.as(1)},
          {up.as(1), down.as(1), padding.as(2), padding.as(3)},
          flip_filter.as<bool>(),
          gain.as<double>()};
}

View planes_like(const char* name, const View& image, int64_t height, int64_t width) {
  Operand(name, image).rank(4, "[N, C, H, W]");
  return with_channels_last(result(image, {image.sizes[0], image.sizes[1], height, width}), is_channels_last(image));
}

void infer_forward(Arguments& call) {
  const auto& [x, f] = call.inputs<2>();
  const Upfirdn2dParams params = params_of(call);
  const FilterSize taps = filter_size("f", f);
  call.output_views[0] = planes_like("x", x, params.y.output_size(bounded(x.sizes[2]), taps.height),
                                     params.x.output_size(bounded(x.sizes[3]), taps.width));
}

void infer_backward(Arguments& call) {
  const auto& [up, down, padding, flip_filter, gain, input_size] = call.attributes<6>();
  call.output_views[0] = planes_like("grad_y", call.input_views[0], input_size.as(0), input_size.as(1));
}

template <auto Function>
Status run(Arguments& call, const Context& context) {
  const auto& [from, f] = call.inputs<2>();
  return Function(from, f, params_of(call), call.output_views[0], context);
}

}  // namespace

Family describe_upfirdn2d() {
  // Factors are (x, y), `padding` is (left, right, top, bottom), and `input_size` is x's (height, width).
  const std::vector attributes{integers("up", 2, 1, 1, kMaxFactor), integers("down", 2, 1, 1, kMaxFactor),
                               integers("padding", 4, 0, -kMaxPadding, kMaxPadding), boolean("flip_filter"),
                               real("gain", 1)};
  return {
      Operator::upfirdn2d,
      "upfirdn2d",
      {{"upfirdn2d", {floats("x"), optional(floats("f"))}, attributes, {floats("y")}, infer_forward, run<upfirdn2d>},
       {"upfirdn2d_backward",
        {floats("grad_y"), optional(floats("f"))},
        joined(attributes, {integers("input_size", 2, 0, 0, kMaxUpsampled)}),
        {floats("grad_x")},
        infer_backward,
        run<upfirdn2d_backward>}}};
}

}  // namespace fatops::detail
