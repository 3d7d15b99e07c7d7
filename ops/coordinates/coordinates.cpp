#include "fatops/coordinates.h"

#include <algorithm>
#include <utility>

#include "coordinates/calls.h"
#include "coordinates/problem.h"
#include "core/checks.h"

namespace fatops {
namespace detail::coordinates {
namespace {

int check_coordinates(const char* name, const View& view, bool may_be_floating = false) {
  if (!may_be_floating || view.dtype > DType::f64) Operand(name, view).integer();
  Operand(name, view).rank(2, "[n, 1 + D]");
  if (view.sizes[1] < 2 || view.sizes[1] > kMaxColumns) {
    reject(name, " must have a batch column and from 1 to ", kMaxColumns - 1, " spatial ones, got shape ",
           shape_text(view));
  }
  expect_in_range("the number of points", view.sizes[0], 0, kMaxPoints);
  return static_cast<int>(view.sizes[1]);
}

const int64_t* host_values(const char* name, const View& view, std::initializer_list<int64_t> shape, int64_t lowest,
                           int64_t highest) {
  if (!view.present()) return nullptr;
  Operand(name, view).dtype(DType::i64).shape(shape).on(Device::cpu()).contiguous();
  const auto* values = static_cast<const int64_t*>(view.data);
  for (int64_t index = 0; index < view.count(); ++index) expect_in_range(name, values[index], lowest, highest);
  return values;
}

const double* host_voxel_size(const View& view, int columns) {
  if (!view.present()) return nullptr;
  Operand("voxel_size", view).dtype(DType::f64).shape({columns - 1}).on(Device::cpu()).contiguous();
  const auto* values = static_cast<const double*>(view.data);
  for (int axis = 0; axis < columns - 1; ++axis) {
    const double size = values[axis];
    if (!std::isfinite(size) || size <= 0) reject("voxel_size must be positive and finite, got ", size);
  }
  return values;
}

MaskBits mask_bits(const int64_t* displacements, int volume, int axes) {
  constexpr int kBits = 32;
  std::pair<double, unsigned> by_length[kBits];
  for (int offset = 0; offset < kBits; ++offset) {
    by_length[offset] = {offset < volume ? 0 : HUGE_VAL, offset};
    for (int axis = 0; offset < volume && volume <= kBits && axis < axes; ++axis)
      by_length[offset].first += std::abs(static_cast<double>(displacements[offset * axes + axis]));
  }
  std::sort(by_length, by_length + kBits);
  MaskBits bits{};
  for (int bit = 0; bit < kBits; ++bit) {
    for (int plane = 0; plane < 5; ++plane) bits.planes[plane] |= (by_length[bit].second >> plane & 1) << bit;
  }
  return bits;
}

template <typename T>
T* index_array(const char* name, const View& view, std::initializer_list<int64_t> shape, Device device) {
  Operand(name, view).dtype(sizeof(T) == 8 ? DType::i64 : DType::i32).shape(shape).on(device).contiguous();
  return static_cast<T*>(view.data);
}

HashTable table_of(const View& view, int64_t size, Device device) {
  return {index_array<uint32_t>("map.table", view, {size}, device), static_cast<uint32_t>(size - 1)};
}

// Points `problem` at a map that has been built.
template <typename Problem>
void read_map(const CoordinateMap& map, Device device, Problem& problem) {
  problem.keys = index_array<int32_t>("map.coordinates", map.coordinates, {kAnySize, problem.columns}, device);
  problem.key_rows = map.coordinates.sizes[0];
  Operand("map.table", map.table).rank(1, "[slots]");
  problem.table = table_of(map.table, coordinate_table_size(greater(map.table.sizes[0] / 2, problem.key_rows)), device);
}

RowsInUse rows_in_use(const View& coordinates, const View& count) {
  Operand::optional("count", count).dtype(DType::i32).on(coordinates.device);
  if (count.present() && count.count() == 0) reject("count must have an element, got shape ", shape_text(count));
  return {coordinates.sizes[0], count.present() ? static_cast<const int32_t*>(count.data) : nullptr};
}

// A reversed search keeps its displacements in `negated`.
SearchProblem describe_search(const Search& search, Device device, std::vector<int64_t>& negated) {
  SearchProblem problem{};
  problem.columns = check_coordinates("coordinates", search.coordinates);
  Operand("coordinates", search.coordinates).dtype(DType::i32).on(device);
  problem.rows = rows_in_use(search.coordinates, search.count);
  problem.volume = static_cast<int>(count_displacements(search.displacements, problem.columns));
  problem.displacements = static_cast<const int64_t*>(search.displacements.data);
  problem.stride = host_values("stride", search.stride, {problem.columns - 1}, 1, INT32_MAX);
  problem.divides = search.reversed;
  if (search.reversed) {
    negated.assign(problem.displacements, problem.displacements + search.displacements.count());
    for (int64_t& value : negated) value = -value;
    problem.displacements = negated.data();
  }
  problem.bits = mask_bits(problem.displacements, problem.volume, problem.columns - 1);
  read_map(search.map, device, problem);
  problem.neighbors =
      index_array<int32_t>("table.neighbors", search.neighbors, {problem.rows.room, problem.volume}, device);
  return problem;
}

}  // namespace

int64_t count_displacements(const View& displacements, int columns) {
  Operand("displacements", displacements).rank(2, "[K, D]");
  host_values("displacements", displacements, {kAnySize, columns - 1}, -kMaxDisplacement, kMaxDisplacement);
  expect_in_range("the number of displacements", displacements.sizes[0], 1, kMaxVolume);
  return displacements.sizes[0];
}

int64_t count_points(const CoordinateSource& source) {
  const int columns = check_coordinates("coordinates", source.coordinates, source.voxel_size.present());
  const int64_t copies = source.displacements.present() ? count_displacements(source.displacements, columns) : 1;
  expect_in_range("the number of points times displacements", source.coordinates.sizes[0] * copies, 0, kMaxPoints);
  return source.coordinates.sizes[0] * copies;
}

void reject_point(const CoordinateSource& source, int64_t point) {
  reject("coordinates must ", source.coordinates.dtype > DType::f64 ? "" : "be finite and ",
         "fit int32, got a value that does not in row ",
         point / (source.displacements.present() ? source.displacements.sizes[0] : 1));
}

Status build(const char* function, const CoordinateSource& source, const CoordinateMap& map,
             const CoordinateIndices& indices, int64_t* rows, const Context& context) {
  const Device device = source.coordinates.device;
  BuildProblem problem{};
  problem.points = count_points(source);
  problem.columns = static_cast<int>(source.coordinates.sizes[1]);
  problem.source_rows = rows_in_use(source.coordinates, source.count);
  problem.voxel_size = host_voxel_size(source.voxel_size, problem.columns);
  Operand::optional("keep", source.keep).dtype(DType::u8).shape({source.coordinates.sizes[0]}).on(device);
  problem.cell = host_values("cell", source.cell, {problem.columns - 1}, 0, INT32_MAX);
  problem.multiplier = host_values("multiplier", source.multiplier, {problem.columns - 1}, 1, INT32_MAX);
  problem.bounds = host_values("bounds", source.bounds, {problem.columns}, 0, INT64_MAX);
  problem.copies = source.displacements.present() ? static_cast<int>(source.displacements.sizes[0]) : 1;
  if (source.displacements.present()) problem.displacements = static_cast<const int64_t*>(source.displacements.data);
  problem.in_cells = source.in_cells;
  problem.by_batch = source.by_batch;
  problem.nearest_batch = source.nearest_batch;

  problem.capacity = rows != nullptr ? problem.points : lesser(problem.points, map.coordinates.sizes[0]);
  if (rows == nullptr) problem.count = index_array<int32_t>("map.count", map.count, {2}, device);
  problem.coordinates =
      index_array<int32_t>("map.coordinates", map.coordinates, {problem.capacity, problem.columns}, device);
  problem.table = table_of(map.table, coordinate_table_size(problem.points), device);
  if (indices.unique_index.present()) {
    problem.unique_index = index_array<int64_t>("unique_index", indices.unique_index, {problem.capacity}, device);
  }
  if (indices.inverse.present())
    problem.inverse = index_array<int64_t>("inverse", indices.inverse, {problem.points}, device);

  Call call(function, Operator::sparse_conv, source.coordinates, context);
  problem.source = {call.input(source.coordinates).data, source.coordinates.dtype};
  if (source.keep.present()) problem.keep = static_cast<const uint8_t*>(call.input(source.keep).data);
  BuildResult result;
  const Status status =
      call.run([&](auto) { result = build_on_host(problem, call); }, [&] { result = build_cuda(problem, call); });
  if (result.first_bad_point >= 0) reject_point(source, result.first_bad_point);
  if (rows != nullptr) *rows = result.rows;
  return status;
}

Status locate(const char* function, const View& points, const View& count, const CoordinateMap& map, const View& cell,
              const View& rows, const View& weights, const Context& context) {
  const Device device = points.device;
  LocateProblem problem{};
  problem.columns = check_coordinates("points", points, true);
  problem.in_use = rows_in_use(points, count);
  if (weights.present()) {
    problem.corner_bits = problem.columns - 1;
    expect_in_range("the dimension of points with weights", problem.corner_bits, 1, kMaxCornerAxes);
  }
  Operand("cell", cell).rank(1, "[D]");
  problem.cell = host_values("cell", cell, {problem.columns - 1}, weights.present() ? 1 : 0, INT32_MAX);
  read_map(map, device, problem);
  problem.corners = points.sizes[0] << problem.corner_bits;
  problem.rows = index_array<int32_t>("rows", rows, {points.sizes[0], int64_t{1} << problem.corner_bits}, device);
  Operand::optional("weights", weights).floating().shape_of(rows).on(device).writable();

  Call call(function, Operator::sparse_conv, points, context);
  problem.points = {call.input(points).data, points.dtype};
  problem.weights = any_floats(call.output(weights));
  return call.run([&](auto) { locate_on_host(problem, call); }, [&] { locate_cuda(problem, call); });
}

Status search(const char* function, const std::vector<Search>& searches, const View& orders, const Context& context,
              bool sorts) {
  const View& subject = searches.front().coordinates;
  SearchBatch batch{{}, 0, nullptr, sorts};
  std::vector<std::vector<int64_t>> negated(searches.size());
  for (size_t index = 0; index < searches.size(); ++index) {
    batch.rows +=
        batch.searches.emplace_back(describe_search(searches[index], subject.device, negated[index])).rows.room;
  }
  batch.orders = index_array<int32_t>("table.order", orders, {batch.rows}, subject.device);

  Call call(function, Operator::sparse_conv, subject, context);
  for (size_t index = 0; index < searches.size(); ++index) {
    batch.searches[index].queries = static_cast<const int32_t*>(call.input(searches[index].coordinates).data);
  }
  return call.run([&](auto) { search_on_host(batch, call); }, [&] { search_cuda(batch, call); });
}

}  // namespace detail::coordinates

using namespace detail;
using namespace detail::coordinates;

Status build_coordinate_map(const CoordinateSource& source, const CoordinateMap& map, const CoordinateIndices& indices,
                            int64_t* rows, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    if (rows == nullptr) reject("rows must point to an int64_t, got null");
    return build(function, source, map, indices, rows, context);
  });
}

Status locate_points(const View& points, const CoordinateMap& map, const View& cell, const View& rows,
                     const View& weights, const Context& context) {
  return guarded(__func__,
                 [&, function = __func__] { return locate(function, points, {}, map, cell, rows, weights, context); });
}

Status find_neighbors(const View& coordinates, const CoordinateMap& map, const View& displacements,
                      const NeighborTable& table, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    return search(function, {{coordinates, {}, map, displacements, {}, false, table.neighbors}}, table.order, context);
  });
}

Status list_pairs(const View& neighbors, const PairLists& pairs, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Device device = neighbors.device;
    PairProblem problem{};
    problem.neighbors = index_array<int32_t>("neighbors", neighbors, {kAnySize, kAnySize}, device);
    expect_in_range("the rows of neighbors", neighbors.sizes[0], 0, kMaxPoints);
    expect_in_range("the offsets of neighbors", neighbors.sizes[1], 1, kMaxVolume);
    problem.rows = neighbors.sizes[0];
    problem.volume = static_cast<int>(neighbors.sizes[1]);
    problem.inputs = index_array<int32_t>("pairs.inputs", pairs.inputs, {problem.volume, kAnySize}, device);
    problem.capacity = pairs.inputs.sizes[1];
    problem.outputs = index_array<int32_t>("pairs.outputs", pairs.outputs, {problem.volume, problem.capacity}, device);
    problem.counts = index_array<int32_t>("pairs.counts", pairs.counts, {problem.volume}, device);

    Call call(function, Operator::sparse_conv, neighbors, context);
    return call.run([&](auto) { list_pairs_on_host(problem, call); }, [&] { list_pairs_cuda(problem, call); });
  });
}

}  // namespace fatops
