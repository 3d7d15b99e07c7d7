#include "fatops/filter_interpolation.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_filter_interpolation(Trial& trial) {
  const Sizes sizes = trial.frame_sizes(trial.size(10));
  const auto frames = [&](int64_t channels) { return trial.planes({sizes[0], channels, sizes[2], sizes[3]}); };
  const FilterInterpolationInputs warp{frames(sizes[1]), frames(2), frames(trial.draw.one_of({16, 16, 1, 36}))};
  trial.run(filter_interpolation, warp, frames(sizes[1]));
  trial.run(filter_interpolation_backward, warp, frames(sizes[1]),
            FilterInterpolationGradients{warp.image, warp.flow, warp.filter});
}

const Caller kCaller(call_filter_interpolation);

}  // namespace
}  // namespace fatops::launches
