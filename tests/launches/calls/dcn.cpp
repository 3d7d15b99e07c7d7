#include "fatops/dcn.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_dcn(Trial& trial) {
  Draw& draw = trial.draw;
  DcnParams params;
  params.groups = static_cast<int32_t>(trial.size(6));
  params.rows.kernel_size = params.columns.kernel_size = draw.one_of({3, 3, 5, 7});
  params.rows.padding = params.columns.padding = params.rows.kernel_size / 2;
  const int64_t batch = trial.size(7), height = trial.size(9), width = trial.size(9);
  const int64_t channels = params.groups * (draw.one_in(4) ? trial.size(7) : 16);
  const int64_t samples = int64_t{params.groups} * params.rows.kernel_size * params.columns.kernel_size;
  const Array image = trial.array({batch, height, width, channels});
  const Array packed = trial.array({batch, height, width, (3 * samples + 7) / 8 * 8});
  const DcnOperands operands{image, packed, {}};
  trial.run(dcn, operands, params, image);
  trial.run(dcn_backward, operands, params, image, operands);
}

const Caller kCaller(call_dcn);

}  // namespace
}  // namespace fatops::launches
