#include "fatops/owned_maps.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_reduce_rows(Trial& trial) {
  const int64_t rows = trial.size(22), volume = trial.size(7), targets = trial.size(22), channels = trial.size(10);
  const OwnedRowLinks links(trial.run, Trial::array({rows, volume}, DType::i32), targets);
  const RowReduction how{links, trial.draw.one_of({Direction::gather, Direction::scatter}),
                         trial.draw.one_of({Reduction::sum, Reduction::mean, Reduction::max})};
  const int64_t output_rows = how.direction == Direction::gather ? rows : targets;
  const Array features = trial.array({rows + targets - output_rows, channels}),
              output = trial.array({output_rows, channels});
  const Array factors = how.reduction == Reduction::sum ? trial.optional({volume, channels}) : Array{};
  const Array record = Trial::array({output_rows, how.reduction == Reduction::max ? channels : 1}, DType::i32);
  trial.run(reduce_rows, features, factors, how, output, record);
  trial.run(reduce_rows_backward, features, factors, how, record, output, ReduceRowsGradients{features, factors});
}

const Caller kCaller(call_reduce_rows);

}  // namespace
}  // namespace fatops::launches
