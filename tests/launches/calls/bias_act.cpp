#include "fatops/bias_act.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_bias_act(Trial& trial) {
  const Sizes sizes = trial.frame_sizes(trial.size(10));
  const BiasActParams params{trial.draw.one_of({Activation::lrelu, Activation::swish})};
  const View x = trial.planes(sizes), y = trial.draw.one_in(4) ? trial.array(sizes) : trial.planes(sizes);
  const Array bias = trial.array({sizes[1]}, trial.any_dtype());
  const bool has_pieces = params.activation == Activation::lrelu && trial.draw.one_in(2);
  const Array pieces = has_pieces ? Trial::array({bias_act_piece_bytes(x.count())}, DType::u8) : Array{};
  trial.run(bias_act, x, bias, params, y, pieces);
  const BiasActSaved saved = has_pieces ? BiasActSaved{{}, {}, pieces} : BiasActSaved{x, bias, {}};
  trial.run(bias_act_backward, trial.planes(sizes), saved, params, y, trial.optional({sizes[1]}));
}

const Caller kCaller(call_bias_act);

}  // namespace
}  // namespace fatops::launches
