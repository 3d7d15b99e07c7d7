#include "fatops/modulated_conv2d.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_modulated_conv2d(Trial& trial) {
  Draw& draw = trial.draw;
  const int64_t channels = trial.size(9) * draw.one_of({1, 8}), outputs = trial.size(9), colours = draw.between(1, 3);
  const Sizes sizes = trial.frame_sizes(channels), per_plane{sizes[0], channels};
  const Array kernel = trial.array({outputs, channels, 3, 3}), scale = trial.array(per_plane);
  const Array output_scale = trial.array({sizes[0], outputs});
  trial.run(modulate_weight, kernel, scale, View{}, ModulateWeightParams{},
            ModulatedWeight{kernel, scale, output_scale});

  const View x = trial.planes(sizes);
  const Array blur = trial.array({4, 4}), rgb_weight = trial.array({colours, channels});
  const Array rgb = trial.array({sizes[0], colours, sizes[2], sizes[3]}),
              noise = trial.array({sizes[0], 1, sizes[2], sizes[3]});
  const Array sums = trial.array({sizes[0], 3 + colours, channels});
  ModulatedActivationOperands operands;
  operands.scale = scale;
  trial.run(modulated_activation, x, operands, ModulatedActivationParams{}, x, View{});
  operands.rgb_weight = rgb_weight;
  trial.run(modulated_activation, x, operands, ModulatedActivationParams{}, x, rgb);
  trial.run(modulated_activation_backward, x, operands, ModulatedActivationParams{}, x, rgb,
            ModulatedActivationGradients{x, noise, sums});
  operands.blur = blur;
  trial.run(modulated_activation, x, operands, ModulatedActivationParams{2, 1, 2, 1}, x, View{});
}

const Caller kCaller(call_modulated_conv2d);

}  // namespace
}  // namespace fatops::launches
