#include "core/description.h"

#include "fatops/coordinates.h"

namespace fatops::detail {
namespace {

int64_t dimension_of(const char* name, const View& points) {
  Operand(name, points).rank(2, "[n, 1 + D]");
  return points.sizes[1] - 1;
}

CoordinateSource source_of(const Arguments& call) {
  const auto& [coordinates, keep] = call.inputs<2>();
  const auto& [cell, displacements, voxel_size] = call.attributes<3>();
  return {coordinates, cell.list(), displacements.rows(dimension_of("coordinates", coordinates)), voxel_size.list(),
          keep};
}

void infer_map(Arguments& call) {
  const CoordinateSource source = source_of(call);
  const View& given = source.coordinates;
  auto& [coordinates, table, unique_index, inverse] = call.outputs<4>();
  expect_in_range("the number of points", given.sizes[0], 0, kMaxPoints);
  const int64_t points = given.sizes[0] * (source.displacements.present() ? source.displacements.sizes[0] : 1);
  expect_in_range("the number of points", points, 0, kMaxPoints);
  coordinates = result(given, {points, given.sizes[1]}, DType::i32);
  table = result(given, {coordinate_table_size(points)}, DType::i32);
  unique_index = inverse = result(given, {points}, DType::i64);
}

Status run_map(Arguments& call, const Context& context) {
  auto& [coordinates, table, unique_index, inverse] = call.outputs<4>();
  int64_t rows = 0;
  const Status status =
      build_coordinate_map(source_of(call), {coordinates, table}, {unique_index, inverse}, &rows, context);
  if (status.ok()) coordinates.sizes[0] = unique_index.sizes[0] = rows;
  return status;
}

void infer_location(Arguments& call) {
  const auto& [points] = call.inputs<1>();
  const auto& [cell, weight_dtype] = call.attributes<2>();
  auto& [rows, weights] = call.outputs<2>();
  const int64_t axes = dimension_of("points", points);
  if (weight_dtype.is_given()) expect_in_range("the dimension for interpolation", axes, 1, kMaxCornerAxes);
  rows = result(points, {points.sizes[0], weight_dtype.is_given() ? int64_t{1} << axes : 1}, DType::i32);
  if (weight_dtype.is_given()) weights = result(points, {rows.sizes[0], rows.sizes[1]}, weight_dtype.as<DType>());
}

Status run_location(Arguments& call, const Context& context) {
  const auto& [points, coordinates, table] = call.inputs<3>();
  const auto& [cell] = call.attributes<1>();
  const auto& [rows, weights] = call.outputs<2>();
  return locate_points(points, {coordinates, table}, cell.list(), rows, weights, context);
}

View displacements_of(const Arguments& call) {
  return call.attribute_values[0].rows(dimension_of("coordinates", call.input_views[0]));
}

void infer_neighbors(Arguments& call) {
  const auto& [coordinates] = call.inputs<1>();
  auto& [neighbors, order] = call.outputs<2>();
  neighbors = result(coordinates, {coordinates.sizes[0], displacements_of(call).sizes[0]}, DType::i32);
  order = result(coordinates, {coordinates.sizes[0]}, DType::i32);
}

Status run_neighbors(Arguments& call, const Context& context) {
  const auto& [coordinates, map_coordinates, table] = call.inputs<3>();
  const auto& [neighbors, order] = call.outputs<2>();
  return find_neighbors(coordinates, {map_coordinates, table}, displacements_of(call), {neighbors, order}, context);
}

void infer_pairs(Arguments& call) {
  const auto& [neighbors] = call.inputs<1>();
  const auto& [capacity] = call.attributes<1>();
  auto& [inputs, outputs, counts] = call.outputs<3>();
  Operand("neighbors", neighbors).rank(2, "[rows, K]");
  inputs = outputs = result(neighbors, {neighbors.sizes[1], capacity.value_or(neighbors.sizes[0])}, DType::i32);
  counts = result(neighbors, {neighbors.sizes[1]}, DType::i32);
}

Status run_pairs(Arguments& call, const Context& context) {
  const auto& [inputs, outputs, counts] = call.outputs<3>();
  return list_pairs(call.input_views[0], {inputs, outputs, counts}, context);
}

}  // namespace

Family describe_coordinates() {
  // `displacements` is [K, D], row by row.
  const fatops_attribute cell = integer_list("cell"), displacements = integer_list("displacements");
  const fatops_operand map_coordinates = indices("map_coordinates"), table = indices("table");
  return {Operator::sparse_conv,
          "sparse_conv",
          {{"build_coordinate_map",
            {numbers("coordinates"), optional(indices("keep"))},
            {cell, displacements, real_list("voxel_size")},
            {map_coordinates, table, indices("unique_index"), indices("inverse")},
            infer_map,
            run_map},
           // With a `weight_dtype`, it finds every corner of a point's cell, and their weights.
           {"locate_points",
            {numbers("points"), map_coordinates, table},
            {cell, float_dtype("weight_dtype")},
            {indices("rows"), optional(floats("weights"))},
            infer_location,
            run_location},
           {"find_neighbors",
            {indices("coordinates"), map_coordinates, table},
            {displacements},
            {indices("neighbors"), indices("order")},
            infer_neighbors,
            run_neighbors},
           {"list_pairs",
            {indices("neighbors")},
            {integer("capacity", kDerived, 0, kMaxPoints)},
            {indices("pair_inputs"), indices("pair_outputs"), indices("pair_counts")},
            infer_pairs,
            run_pairs}}};
}

}  // namespace fatops::detail
