#include "fatops/flow_projection.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_flow_projection(Trial& trial) {
  const Sizes sizes = trial.frame_sizes(2);
  const View flow = trial.planes(sizes), plane = trial.planes({sizes[0], 1, sizes[2], sizes[3]});
  const FlowProjectionInputs sources{flow, plane};
  const FlowProjectionResults projected{flow, plane};
  trial.run(flow_projection, sources, trial.draw.one_in(2), projected);
  trial.run(flow_projection_backward, sources, projected, flow, FlowProjectionGradients{flow, plane});
}

const Caller kCaller(call_flow_projection);

}  // namespace
}  // namespace fatops::launches
