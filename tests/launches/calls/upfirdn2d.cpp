#include "fatops/upfirdn2d.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_upfirdn2d(Trial& trial) {
  Draw& draw = trial.draw;
  const bool is_usual = !draw.one_in(3);
  const Sizes taps = is_usual ? draw.one_of({Sizes{4, 4}, Sizes{4}, Sizes{12}})
                              : draw.one_of({Sizes{trial.size(7)}, Sizes{trial.size(6), trial.size(6)}});
  Resampling axis =
      is_usual ? draw.one_of<Resampling>({{1, 1}, {2, 1}, {1, 2}}) : Resampling{draw.size(8), draw.size(8)};
  axis.pad_before = draw.between(0, 12);
  axis.pad_after = static_cast<int>(std::max(taps.front(), taps.back()));
  const Sizes sizes = trial.frame_sizes(trial.size(9));
  const View x = trial.planes(sizes), filter = Trial::array(taps, DType::f32);
  const View y = trial.planes(
      {sizes[0], sizes[1], axis.output_size(sizes[2], taps.front()), axis.output_size(sizes[3], taps.back())});
  trial.run(upfirdn2d, x, filter, Upfirdn2dParams{axis, axis}, y);
  trial.run(upfirdn2d_backward, y, filter, Upfirdn2dParams{axis, axis}, x);
}

const Caller kCaller(call_upfirdn2d);

}  // namespace
}  // namespace fatops::launches
