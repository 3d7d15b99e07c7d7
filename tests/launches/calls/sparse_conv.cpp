#include "fatops/sparse_conv.h"
#include "fatops/owned_maps.h"
#include "trial.h"

namespace fatops::launches {
namespace {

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
  const Array offsets = cube_displacements(dimension, trial.draw.between(1, 6));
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

const Caller kCaller(call_sparse_conv);

}  // namespace
}  // namespace fatops::launches
