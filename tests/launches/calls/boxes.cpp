#include "fatops/boxes.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_boxes(Trial& trial) {
  Draw& draw = trial.draw;
  const int64_t rows = trial.size(17), columns = trial.size(16), batch = trial.size(4), points = trial.size(22);
  trial.run(box_overlap, trial.array({rows, 5}), trial.array({columns, 7}), BoxOverlapParams{},
            trial.array({rows, columns}));
  trial.run(nms, trial.array({rows, draw.one_of({4, 5, 7})}), trial.optional({rows}), NmsParams{},
            Trial::array({rows}, DType::i64), Trial::array({1}, DType::i64));
  trial.run(points_in_boxes, trial.array({batch, points, 3}), trial.array({batch, columns, 7}), PointsInBoxesParams{},
            Trial::array({batch, points}, DType::i32));
}

const Caller kCaller(call_boxes);

}  // namespace
}  // namespace fatops::launches
