#include "fatops/coordinates.h"

#include <algorithm>
#include <utility>

#include "coordinates/problem.h"
#include "core/checks.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::coordinates;

constexpr int64_t kMaxColumns = 1 << 10;
constexpr int64_t kMaxVolume = 1 << 20;
// Anything longer leaves int32 from every point, and adding this much to one cannot overflow.
constexpr int64_t kMaxDisplacement = int64_t{1} << 62;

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

const int64_t* host_displacements(const View& view, int columns) {
  const int64_t* values =
      host_values("displacements", view, {kAnySize, columns - 1}, -kMaxDisplacement, kMaxDisplacement);
  if (view.present()) expect_in_range("the number of displacements", view.sizes[0], 1, kMaxVolume);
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

}  // namespace

Status build_coordinate_map(const CoordinateSource& source, const CoordinateMap& map, const CoordinateIndices& indices,
                            int64_t* rows, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    if (rows == nullptr) reject("rows must point to an int64_t, got null");
    const Device device = source.coordinates.device;
    BuildProblem problem{};
    problem.columns = check_coordinates("coordinates", source.coordinates, source.voxel_size.present());
    problem.voxel_size = host_voxel_size(source.voxel_size, problem.columns);
    Operand::optional("keep", source.keep).dtype(DType::u8).shape({source.coordinates.sizes[0]}).on(device);
    problem.cell = host_values("cell", source.cell, {problem.columns - 1}, 1, INT32_MAX);
    problem.displacements = host_displacements(source.displacements, problem.columns);
    problem.copies = source.displacements.present() ? static_cast<int>(source.displacements.sizes[0]) : 1;
    problem.points = source.coordinates.sizes[0] * problem.copies;
    expect_in_range("the number of points times displacements", problem.points, 0, kMaxPoints);
    problem.coordinates =
        index_array<int32_t>("map.coordinates", map.coordinates, {problem.points, problem.columns}, device);
    problem.table = table_of(map.table, coordinate_table_size(problem.points), device);
    if (indices.unique_index.present()) {
      problem.unique_index = index_array<int64_t>("unique_index", indices.unique_index, {problem.points}, device);
    }
    if (indices.inverse.present())
      problem.inverse = index_array<int64_t>("inverse", indices.inverse, {problem.points}, device);

    Call call(function, Operator::sparse_conv, source.coordinates, context);
    problem.source = {call.input(source.coordinates).data, source.coordinates.dtype};
    if (source.keep.present()) problem.keep = static_cast<const uint8_t*>(call.input(source.keep).data);
    BuildResult result;
    const Status status =
        call.run([&](auto) { result = build_on_host(problem, call); }, [&] { result = build_cuda(problem, call); });
    if (result.first_bad_point >= 0) {
      reject("coordinates must ", problem.source.is_integer() ? "" : "be finite and ",
             "fit int32, got a value that does not in row ", result.first_bad_point / problem.copies);
    }
    *rows = result.rows;
    return status;
  });
}

Status locate_points(const View& points, const CoordinateMap& map, const View& cell, const View& rows,
                     const View& weights, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Device device = points.device;
    LocateProblem problem{};
    problem.columns = check_coordinates("points", points, true);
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
  });
}

Status find_neighbors(const View& coordinates, const CoordinateMap& map, const View& displacements,
                      const NeighborTable& table, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Device device = coordinates.device;
    SearchProblem problem{};
    problem.columns = check_coordinates("coordinates", coordinates);
    Operand("coordinates", coordinates).dtype(DType::i32);
    problem.rows = coordinates.sizes[0];
    Operand("displacements", displacements).rank(2, "[K, D]");
    problem.displacements = host_displacements(displacements, problem.columns);
    problem.volume = static_cast<int>(displacements.sizes[0]);
    problem.bits = mask_bits(problem.displacements, problem.volume, problem.columns - 1);
    read_map(map, device, problem);
    problem.neighbors =
        index_array<int32_t>("table.neighbors", table.neighbors, {problem.rows, problem.volume}, device);
    problem.order = index_array<int32_t>("table.order", table.order, {problem.rows}, device);

    Call call(function, Operator::sparse_conv, coordinates, context);
    problem.queries = static_cast<const int32_t*>(call.input(coordinates).data);
    return call.run([&](auto) { search_on_host(problem, call); }, [&] { search_cuda(problem, call); });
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
