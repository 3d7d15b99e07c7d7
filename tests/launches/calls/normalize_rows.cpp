#include "fatops/normalize_rows.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_normalize_rows(Trial& trial) {
  const int64_t channels = trial.size(12);
  const Array features = trial.array({trial.size(24), channels}), statistic = trial.array({channels});
  const ChannelStatistics statistics{statistic, statistic};
  trial.run(normalize_rows, features, statistics, features);
  const Array saved = Trial::array({4, channels}, trial.dtype == DType::f64 ? DType::f64 : DType::f32);
  const Array output = trial.draw.one_in(2) ? features : Array{};
  trial.run(batch_norm_rows, features, BatchNormLayer{}, NormEpilogue{}, saved, output);
  trial.run(batch_norm_rows_backward, features, BatchNormSaved{features, statistics},
            BatchNormGradients{output, statistic});
}

const Caller kCaller(call_normalize_rows);

}  // namespace
}  // namespace fatops::launches
