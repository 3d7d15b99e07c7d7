#include "fatops/filtered_lrelu.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_filtered_lrelu(Trial& trial) {
  Draw& draw = trial.draw;
  const auto factors = draw.one_of<Resampling>({{2, 2}, {4, 2}, {2, 4}, {draw.size(4), draw.size(4)}});
  const auto taps = [&](int factor) { return Sizes(draw.between(1, 2), draw.one_in(4) ? draw.size(32) : 6 * factor); };
  const Sizes up = taps(factors.up), down = taps(factors.down), sizes = trial.frame_sizes(trial.size(9));
  const int before = draw.between(0, 12), after = static_cast<int>(up[0] + down[0]);
  const FilteredLreluParams params{factors.up, factors.down, before, after, before,
                                   after,      false,        1,      0.2,   draw.one_of({kNoClamp, 256.0})};
  const FilteredLreluFilters filters{Trial::array(up, DType::f32), Trial::array(down, DType::f32)};
  const View x = trial.planes(sizes), bias = trial.optional({sizes[1]});
  const View y = trial.planes({sizes[0], sizes[1], params.output_height(sizes[2], up[0], down[0]),
                               params.output_width(sizes[3], up[0], down[0])});
  const Array pieces = Trial::array({filtered_lrelu_piece_bytes(y, filters.down, params.down)}, DType::u8);
  trial.run(filtered_lrelu, x, filters, bias, params, y, draw.one_in(2) ? pieces : Array{});
  trial.run(filtered_lrelu_backward, y, filters, pieces, params, x, bias);
  trial.run(filtered_lrelu_tangent, x, filters, bias, pieces, params, y);
  const Array scale = trial.array({sizes[0], sizes[1]});
  trial.run(filtered_lrelu_scaled, x, filters, bias, FilteredLreluScales{scale, scale}, params, y);
}

const Caller kCaller(call_filtered_lrelu);

}  // namespace
}  // namespace fatops::launches
