#include "fatops/owned_network.h"
#include "network_file.h"
#include "trial.h"

namespace fatops::launches {
namespace {

// With a capacity, since the described GPU counts no rows.
void call_network(Trial& trial) {
  const std::string file = tests::zero_weights(trial.dtype).file(tests::sample_graph(trial.dtype));
  const int64_t points = trial.size(22), capacity = trial.size(22);
  NetworkRunner run({tests::in_memory(file), Device::cuda()}, trial.any_context());
  run({trial.array({points, 3}), Trial::array({points, 4}, DType::i32), Trial::array({4}, DType::i32),
       host_table({capacity}, {1})});
}

const Caller kCaller(call_network);

}  // namespace
}  // namespace fatops::launches
