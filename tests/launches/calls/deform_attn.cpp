#include "fatops/deform_attn.h"
#include "trial.h"

namespace fatops::launches {
namespace {

void call_deform_attn(Trial& trial) {
  Draw& draw = trial.draw;
  const int64_t batch = trial.size(6), queries = trial.size(17), heads = trial.size(4), levels = draw.between(1, 5);
  const int64_t channels = draw.one_in(2) ? 32 : trial.size(9), points = draw.one_in(3) ? 4 : trial.size(4);
  Sizes shapes;
  int64_t pixels = 0;
  for (int64_t level = 0; level < levels; ++level) {
    shapes.insert(shapes.end(), {trial.size(8), trial.size(8)});
    pixels += shapes[2 * level] * shapes[2 * level + 1];
  }
  const Array table = draw.one_in(2) ? host_table(shapes, {levels, 2}) : Trial::array({levels, 2}, DType::i64);
  const DType samples = draw.one_of({trial.dtype, DType::f32});
  DeformAttnInputs inputs;
  inputs.value = trial.array({batch, pixels, heads, channels});
  inputs.spatial_shapes = table;
  inputs.locations = Trial::array({batch, queries, heads, levels, points, 2}, samples);
  inputs.weights = Trial::array({batch, queries, heads, levels, points}, samples);
  if (draw.one_in(3)) inputs.reference_points = Trial::array({batch, queries, levels, 2}, samples);
  const Array output = trial.array({batch, queries, heads * channels});
  trial.run(ms_deformable_im2col, inputs, output);
  trial.run(ms_deformable_col2im, inputs, output, output,
            DeformAttnGradients{trial.optional({batch, pixels, heads, channels}), inputs.locations, inputs.weights,
                                inputs.reference_points});
}

const Caller kCaller(call_deform_attn);

}  // namespace
}  // namespace fatops::launches
