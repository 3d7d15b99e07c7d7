#include "fatops/points.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_points(Trial& trial) {
  const int64_t batch = trial.size(8), centres = trial.size(18);
  const Array points = trial.array({batch, trial.size(22), 3});
  trial.run(furthest_point_sample, points, Trial::array({batch, trial.size(12)}, DType::i32));
  trial.run(ball_query, points, trial.array({batch, centres, 3}), CloudCounts{}, 1.0F,
            Trial::array({batch, centres, trial.size(7)}, DType::i32));
}

const Caller kCaller(call_points);

}  // namespace
}  // namespace fatops::launches
