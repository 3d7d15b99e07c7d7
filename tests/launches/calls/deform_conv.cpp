#include "fatops/deform_conv.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_deform_conv(Trial& trial) {
  Draw& draw = trial.draw;
  const int64_t groups = draw.one_of({1, 1, 1, 4}), offset_groups = draw.one_of({1, 1, 2, 16});
  const int32_t kernel = draw.one_of({1, 3, 3, 4, 7}), stride = draw.between(1, 2);
  const DeformConvParams params{{stride, stride}, {kernel / 2, kernel / 2}, {1, 1}};
  const bool is_wide = draw.one_in(4);  // As in a detector, whose layers have kernels of their own.
  const Sizes usual = is_wide
                          ? Sizes{trial.size(5), 256 * groups, 40, 60}
                          : Sizes{trial.size(3), groups * offset_groups * trial.size(7), trial.size(9), trial.size(9)};
  const Sizes sizes = draw.one_in(20) ? Sizes{1, 512, 4096, 2048} : usual;  // One image beyond 32-bit places.
  const auto at_each_output = [&](int64_t channels) {
    return trial.planes(
        {sizes[0], channels, params.output_size(0, sizes[2], kernel), params.output_size(1, sizes[3], kernel)});
  };
  const int64_t outputs = groups * (is_wide ? draw.one_of({64, 128, 256}) : trial.size(9)),
                samples = offset_groups * kernel * kernel;
  const DeformConvInputs inputs{trial.planes(sizes), at_each_output(2 * samples),
                                trial.planes({outputs, sizes[1] / groups, kernel, kernel}), trial.optional({outputs}),
                                draw.one_in(4) ? View{} : at_each_output(samples)};
  const View output = at_each_output(outputs);
  trial.run(deform_conv2d, inputs, params, output);
  trial.run(deform_conv2d_backward, inputs, params, output,
            DeformConvGradients{inputs.input, inputs.offset, inputs.weight, inputs.bias, inputs.mask});
}

const Caller kCaller(call_deform_conv);

}  // namespace
}  // namespace fatops::launches
