#include "fatops/correlation.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_correlation(Trial& trial) {
  Draw& draw = trial.draw;
  const int reach = draw.between(0, 20), patch = draw.one_of({1, 1, 3});
  const CorrelationParams params{reach + patch / 2, patch, reach, draw.one_of({1, 1, 2}), draw.between(1, 3)};
  const Sizes sizes = trial.frame_sizes(trial.size(9));
  const View a = trial.planes(sizes), b = trial.planes(sizes);
  const View output =
      trial.planes({sizes[0], params.output_channels(), params.output_size(sizes[2]), params.output_size(sizes[3])});
  trial.run(correlation, a, b, params, output);
  trial.run(correlation_backward, a, b, params, output, a, b);
}

const Caller kCaller(call_correlation);

}  // namespace
}  // namespace fatops::launches
