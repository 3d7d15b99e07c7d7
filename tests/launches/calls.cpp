// Calls every operator on thousands of random problems, from one element to more than 2^31, and lists the launches.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <string>

#include "draw.h"
#include "dry_device.h"
#include "fatops/fatops.h"
#include "network_file.h"

namespace fatops::launches {
namespace {

using Sizes = std::vector<int64_t>;
using tests::Draw;

constexpr unsigned kProblems = 3000;

struct Trial {
  explicit Trial(unsigned seed) : draw(seed) {}

  DType any_dtype() { return draw.one_of({DType::f16, DType::bf16, DType::f32, DType::f64}); }

  // Up to 2 ** `bits`, with each power of two about as likely.
  int64_t size(int bits) { return draw.size(1 << draw.between(0, bits)); }

  static Array array(const Sizes& sizes, DType element) { return {element, Device::cuda(), sizes}; }
  Array array(const Sizes& sizes) const { return array(sizes, dtype); }
  Array optional(const Sizes& sizes) { return draw.one_in(4) ? Array{} : array(sizes); }

  // [N, C, H, W], in this trial's order of axes.
  View planes(const Sizes& sizes) const {
    View view = array(sizes);
    if (!channels_last) return view;
    view.strides[1] = 1;
    view.strides[2] = sizes[1] * sizes[3];
    view.strides[3] = sizes[1];
    return view;
  }

  Sizes frame_sizes(int64_t channels) { return {size(3), channels, size(11), size(11)}; }

  Context any_context() {
    Context context;
    context.deterministic = draw.one_in(3);
    context.allow_tf32 = draw.one_in(2);
    return context;
  }

  Draw draw;
  DType dtype = any_dtype();
  bool channels_last = draw.one_in(4);
  Runner run{Device::cuda(), any_context()};
};

Array host_table(const Sizes& values, const Sizes& sizes) {
  return Array::from_host(values.data(), DType::i64, Device::cpu(), sizes);
}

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

void call_upfirdn2d(Trial& trial) {
  Draw& draw = trial.draw;
  const bool is_usual = !draw.one_in(3);
  const Sizes taps = is_usual ? draw.one_of({Sizes{4, 4}, Sizes{4}, Sizes{12}})
                              : draw.one_of({Sizes{trial.size(7)}, Sizes{trial.size(6), trial.size(6)}});
  Resampling axis =
      is_usual ? draw.one_of<Resampling>({{1, 1}, {2, 1}, {1, 2}}) : Resampling{draw.size(8), draw.size(8)};
  axis.pad_before = draw.between(0, 12);
  axis.pad_after = static_cast<int>(std::max(taps.front(), taps.back()));
  const Sizes sizes = trial.frame_sizes(trial.size(9));
  const View x = trial.planes(sizes), filter = Trial::array(taps, DType::f32);
  const View y = trial.planes(
      {sizes[0], sizes[1], axis.output_size(sizes[2], taps.front()), axis.output_size(sizes[3], taps.back())});
  trial.run(upfirdn2d, x, filter, Upfirdn2dParams{axis, axis}, y);
  trial.run(upfirdn2d_backward, y, filter, Upfirdn2dParams{axis, axis}, x);
}

void call_filtered_lrelu(Trial& trial) {
  Draw& draw = trial.draw;
  const auto factors = draw.one_of<Resampling>({{2, 2}, {4, 2}, {2, 4}, {draw.size(4), draw.size(4)}});
  const auto taps = [&](int factor) { return Sizes(draw.between(1, 2), draw.one_in(4) ? draw.size(32) : 6 * factor); };
  const Sizes up = taps(factors.up), down = taps(factors.down), sizes = trial.frame_sizes(trial.size(9));
  const int before = draw.between(0, 12), after = static_cast<int>(up[0] + down[0]);
  const FilteredLreluParams params{factors.up, factors.down, before, after, before,
                                   after,      false,        1,      0.2,   draw.one_of({kNoClamp, 256.0})};
  const FilteredLreluFilters filters{Trial::array(up, DType::f32), Trial::array(down, DType::f32)};
  const View x = trial.planes(sizes), bias = trial.optional({sizes[1]});
  const View y = trial.planes({sizes[0], sizes[1], params.output_height(sizes[2], up[0], down[0]),
                               params.output_width(sizes[3], up[0], down[0])});
  const Array pieces = Trial::array({filtered_lrelu_piece_bytes(y, filters.down, params.down)}, DType::u8);
  trial.run(filtered_lrelu, x, filters, bias, params, y, draw.one_in(2) ? pieces : Array{});
  trial.run(filtered_lrelu_backward, y, filters, pieces, params, x, bias);
  trial.run(filtered_lrelu_tangent, x, filters, bias, pieces, params, y);
}

void call_deform_attn(Trial& trial) {
  Draw& draw = trial.draw;
  const int64_t batch = trial.size(6), queries = trial.size(17), heads = trial.size(4), levels = draw.between(1, 5);
  const int64_t channels = draw.one_in(2) ? 32 : trial.size(9), points = trial.size(4);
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

// The rows are taken as all distinct, since no kernel counts them.
OwnedCoordinateMap call_coordinates(Trial& trial, int64_t dimension) {
  Runner on_host(Device::cpu());
  OwnedCoordinateMap map(on_host, {Array(DType::i32, Device::cpu(), {0, 1 + dimension}), {}, {}});
  const int64_t rows = trial.size(24);
  map.coordinates = Trial::array({rows, 1 + dimension}, DType::i32);
  map.table = Trial::array({coordinate_table_size(rows)}, DType::i32);
  const Array points = Trial::array({rows, 1 + dimension}, DType::i64),
              cell = host_table(Sizes(dimension, 2), {dimension});
  int64_t unique = 0;
  View keep = Trial::array({rows}, DType::u8);
  keep.strides[0] = trial.draw.between(1, 2);
  trial.run(build_coordinate_map, CoordinateSource{points, cell, {}, {}, keep}, map, CoordinateIndices{}, &unique);
  trial.run(locate_points, points, map, cell, Trial::array({rows, 1}, DType::i32), View{});
  return map;
}

void call_sparse_conv(Trial& trial) {
  const auto width = [&] { return trial.draw.one_in(2) ? trial.size(10) : 8 << trial.draw.between(0, 6); };
  const int64_t dimension = trial.draw.between(2, 3), in_channels = width(), out_channels = width();
  const OwnedCoordinateMap from = call_coordinates(trial, dimension), to = call_coordinates(trial, dimension);
  const Array offsets = cube_displacements(dimension, trial.draw.between(1, 5));
  const OwnedKernelMap map(trial.run, from, to, offsets);
  const Array features = trial.array({from.rows(), in_channels}), output = trial.array({to.rows(), out_channels});
  const Array weight = Trial::array({offsets.view().sizes[0], in_channels, out_channels}, trial.any_dtype());
  const Array bias = trial.optional({out_channels});
  trial.run(sparse_conv, features, weight, bias, map, output);
  trial.run(sparse_conv_backward, features, weight, map, output, SparseConvGradients{features, weight, bias});
  trial.run(schedule_sparse_conv, map.map().forward, Trial::array({kSparseConvScheduleSize}, DType::i32));
  trial.run(linear_rows, features, trial.array({in_channels, out_channels}), Epilogue{bias},
            trial.array({from.rows(), out_channels}));
}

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

// With a capacity, since the described GPU counts no rows.
void call_network(Trial& trial) {
  const std::string file = tests::zero_weights(trial.dtype).file(tests::sample_graph(trial.dtype));
  const int64_t points = trial.size(22), capacity = trial.size(22);
  NetworkRunner run({tests::in_memory(file), Device::cuda()}, trial.any_context());
  run({trial.array({points, 3}), Trial::array({points, 4}, DType::i32), Trial::array({4}, DType::i32),
       host_table({capacity}, {1})});
}

void call_flow_operators(Trial& trial) {
  const Sizes sizes = trial.frame_sizes(trial.size(10));
  const auto frames = [&](int64_t channels) { return trial.planes({sizes[0], channels, sizes[2], sizes[3]}); };
  const FlowProjectionInputs sources{frames(2), frames(1)};
  const FlowProjectionResults projected{frames(2), frames(1)};
  trial.run(flow_projection, sources, trial.draw.one_in(2), projected);
  trial.run(flow_projection_backward, sources, projected, frames(2), FlowProjectionGradients{frames(2), frames(1)});

  const FilterInterpolationInputs warp{frames(sizes[1]), frames(2), frames(trial.draw.one_of({16, 16, 1, 36}))};
  trial.run(filter_interpolation, warp, frames(sizes[1]));
  trial.run(filter_interpolation_backward, warp, frames(sizes[1]),
            FilterInterpolationGradients{warp.image, warp.flow, warp.filter});
}

void call_correlation(Trial& trial) {
  Draw& draw = trial.draw;
  const int reach = draw.between(0, 20), patch = draw.one_of({1, 1, 3});
  const CorrelationParams params{reach + patch / 2, patch, reach, draw.one_of({1, 1, 2}), draw.between(1, 3)};
  const Sizes sizes = trial.frame_sizes(trial.size(9));
  const View a = trial.planes(sizes), b = trial.planes(sizes);
  const View output =
      trial.planes({sizes[0], params.output_channels(), params.output_size(sizes[2]), params.output_size(sizes[3])});
  trial.run(correlation, a, b, params, output);
  trial.run(correlation_backward, a, b, params, output, a, b);
}

int call_everything() {
  int failures = 0;
  for (const auto call : {call_bias_act, call_upfirdn2d, call_filtered_lrelu, call_deform_attn, call_sparse_conv,
                          call_reduce_rows, call_normalize_rows, call_network, call_flow_operators, call_correlation}) {
    for (unsigned seed = 0; seed < kProblems; ++seed) {
      try {
        Trial trial(seed);
        call(trial);
      } catch (const Exception& error) {
        std::fprintf(stderr, "seed %u: %s\n", seed, error.what());
        ++failures;
      }
    }
  }
  return failures;
}

}  // namespace
}  // namespace fatops::launches

int main(int argc, char** argv) {
  using namespace fatops;
  if (argc != 4) {
    std::fputs("usage: fatops_launches IMAGE MULTIPROCESSORS SHARED_BYTES_PER_BLOCK\n", stderr);
    return 2;
  }
  launches::described_gpu() = {detail::GpuImage::from_name(argv[1]).to_public(), "described", "described",
                               std::stoi(argv[2]), std::stoi(argv[3])};
  const int failures = launches::call_everything();
  launches::print_launches();
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
