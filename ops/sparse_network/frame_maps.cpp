#include "sparse_network/frame_maps.h"

#include <algorithm>

#include "core/checks.h"

namespace fatops::detail::network {
namespace {

// Enough for the workspace and for the maps that are not results, unless one generates rows.
int64_t pool_bytes(const Graph& graph, int64_t points) {
  constexpr int64_t kPadding = 8 * kBlockAlignment, kWorkspacePerPoint = 10, kIndicesPerPoint = 16;
  const int64_t coordinates = 4 * points * (1 + graph.dimension);
  int64_t bytes = coordinates + kWorkspacePerPoint * points + kPadding;
  for (const Map& map : graph.maps) {
    if (map.wants_indices) bytes += kIndicesPerPoint * points + kPadding;
    if (!map.is_result) bytes += coordinates + 4 * coordinate_table_size(points) + kPadding;
  }
  // The layers reuse it, so it may as well be large enough for some features of the first map.
  int64_t roomier = INT64_MAX;
  for (const Value& value : graph.values) {
    const int64_t needed = round_up(points * value.channels * size_of(value.dtype), kBlockAlignment);
    if (value.map == 0 && needed >= bytes) roomier = std::min(roomier, needed);
  }
  return roomier <= bytes + bytes / 2 ? roomier : bytes;
}

}  // namespace

View host_list(const Integers& values) {
  if (values.empty()) return {};
  return dense_view(values.data(), DType::i64, Device::cpu(), {static_cast<int64_t>(values.size())});
}

View host_rows(const Integers& values, int64_t columns) {
  if (values.empty()) return {};
  return dense_view(values.data(), DType::i64, Device::cpu(), {static_cast<int64_t>(values.size()) / columns, columns});
}

template <typename Body>
void FrameMaps::for_dense_steps_on(int map, const Body& body) const {
  for (const Step& step : graph_.steps) {
    const auto* dense = std::get_if<ToDense>(&step.work);
    if (dense != nullptr && graph_.values[dense->input].map == map) body(*dense);
  }
}

FrameMaps::FrameMaps(const Graph& graph, const Frame& frame, Supplies& supplies, const Call& call)
    : graph_(graph),
      points_{frame.coordinates, {}, frame.count},
      unit_voxel_(graph.dimension, 1),
      cache_(supplies, static_cast<int>(graph.maps.size()), frame.capacity.present()) {
  const auto maps = static_cast<int>(graph.maps.size());
  if (maps > 0) supplies.reserve_pool(pool_bytes(graph, rows(kPoints)));
  for (int map = 0; map < maps; ++map) {
    auto* count = static_cast<int32_t*>(cache_.add(recipe_of(map, frame), graph.maps[map].is_result).map.count.data);
    for_dense_steps_on(map, [&](const ToDense& step) {
      for_each(CheckDense{grid_of(step), count + 1}, rows(map), call, supplies.device());
    });
  }
  cache_.settle();
  for (int map = 0; map < maps && !frame.capacity.present(); ++map) {
    if (graph.maps[map].distinct && rows(map) < rows(kPoints))
      reject("coordinates must be distinct for this network, got ", rows(map), " cells in ", rows(kPoints), " rows");
    if (cache_.mark_of(map) != kOutsideDense) continue;
    for_dense_steps_on(map, [&](const ToDense& step) {
      reject("coordinates must lie within the dense output, which has ",
             shape_text(step.sizes.data(), 1 + graph.dimension), " batch items and cells from ",
             shape_text(&step.origin[1], graph.dimension), " on, got a row outside it");
    });
  }
  if (frame.report.present()) write_report(frame.report, call);
}

MapRecipe FrameMaps::recipe_of(int index, const Frame& frame) const {
  const Map& map = graph_.maps[index];
  MapRecipe recipe{
      {{}, host_list(map.cell), host_rows(map.displacements, graph_.dimension)}, map.source, map.wants_indices};
  CoordinateSource& source = recipe.source;
  source.multiplier = host_list(map.multiplier);
  source.in_cells = map.in_cells;
  source.bounds = host_list(map.bounds);
  source.by_batch = map.by_batch;
  source.nearest_batch = map.nearest_batch;
  if (map.source == kPoints) {
    source.coordinates = frame.coordinates;
    source.count = frame.count;
    if (graph_.coordinate_dtype != DType::i32)
      source.voxel_size = dense_view(unit_voxel_.data(), DType::f64, Device::cpu(), {int64_t{graph_.dimension}});
  }
  if (frame.capacity.present())
    recipe.capacity = static_cast<const int64_t*>(frame.capacity.data)[frame.capacity.sizes[0] == 1 ? 0 : index];
  return recipe;
}

coordinates::RowsInUse FrameMaps::rows_in_use(int map) const {
  const View& count = (*this)[map].count;
  return {rows(map), count.present() ? static_cast<const int32_t*>(count.data) : nullptr};
}

DenseGrid FrameMaps::grid_of(const ToDense& step) const {
  const Value& value = graph_.values[step.input];
  DenseGrid grid{static_cast<const int32_t*>((*this)[value.map].coordinates.data),
                 rows_in_use(value.map),
                 1 + graph_.dimension,
                 value.channels,
                 {},
                 {},
                 {}};
  std::copy(step.sizes.begin(), step.sizes.end(), grid.sizes);
  std::copy(step.origin.begin(), step.origin.end(), grid.origin);
  std::copy(step.step.begin(), step.step.end(), grid.step);
  return grid;
}

void FrameMaps::write_report(const View& report, const Call& call) const {
  WriteReport job{rows_in_use(kPoints),
                  static_cast<int>(graph_.maps.size()),
                  static_cast<const int32_t*>(cache_.counts().data),
                  {},
                  static_cast<int32_t*>(report.data)};
  for (int map = 0; map < job.maps; ++map) {
    job.rooms[map] = static_cast<int32_t>(rows(map));
    if (graph_.maps[map].distinct) job.distinct |= uint64_t{1} << map;
  }
  for_each(job, 1, call, report.device);
}

}  // namespace fatops::detail::network
