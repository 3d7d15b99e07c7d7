// Builds coordinate maps and kernel maps.
#include "fatops/maps.h"

#include <pybind11/stl.h>

#include <array>

#include "allocating_call.h"
#include "module.h"

namespace fatops::python {
namespace {

using Integers = std::vector<int64_t>;

// Absent if it is empty.
template <typename T>
View host_list(const std::vector<T>& values) {
  const DType dtype = std::is_same_v<T, double> ? DType::f64 : DType::i64;
  return values.empty() ? View{}
                        : dense_view(values.data(), dtype, Device::cpu(), {static_cast<int64_t>(values.size())});
}

// `values` has a row for each displacement of `coordinates`.
View host_displacements(const Integers& values, const View& coordinates) {
  if (values.empty() || coordinates.rank != 2 || coordinates.sizes[1] < 2) return {};
  const int64_t axes = coordinates.sizes[1] - 1;
  return dense_view(values.data(), DType::i64, Device::cpu(), {static_cast<int64_t>(values.size()) / axes, axes});
}

py::tuple build_map(py::handle backend, py::handle coordinates, py::handle keep, const Integers& cell,
                    const Integers& displacements, const std::vector<double>& voxel_size) {
  AllocatingCall call(backend, coordinates, "coordinates");
  const MapRecipe recipe{{call.like(), host_list(cell), host_displacements(displacements, call.like()),
                          host_list(voxel_size), call.view_of(keep, "keep")},
                         -1,
                         true};
  BuiltMap built;
  call.run([&](const Allocator& allocator, const Context& context) {
    return build_coordinate_maps(&recipe, &built, 1, allocator, context);
  });
  return py::make_tuple(call.array_of(built.map.coordinates), call.array_of(built.map.table),
                        call.array_of(built.indices.unique_index), call.array_of(built.indices.inverse));
}

// The map of a grid that counts its own cells, with no indices.
py::tuple build_grid_map(py::handle backend, py::handle coordinates, const Integers& multiplier,
                         const Integers& displacements, const Integers& cell, const Integers& bounds, bool by_batch) {
  AllocatingCall call(backend, coordinates, "coordinates");
  MapRecipe recipe{{call.like(), host_list(cell), host_displacements(displacements, call.like())}};
  recipe.source.multiplier = host_list(multiplier);
  recipe.source.in_cells = !cell.empty();
  recipe.source.bounds = host_list(bounds);
  recipe.source.by_batch = by_batch;
  BuiltMap built;
  call.run([&](const Allocator& allocator, const Context& context) {
    return build_coordinate_maps(&recipe, &built, 1, allocator, context);
  });
  return py::make_tuple(call.array_of(built.map.coordinates), call.array_of(built.map.table));
}

// Takes the forward table if there is one already, and returns the forward table, the backward table and the pairs.
py::tuple complete_map(py::handle backend, py::handle input, py::handle input_table, py::handle output,
                       py::handle output_table, py::object neighbors, py::object order, const Integers& displacements,
                       const Integers& stride, const std::array<bool, 3>& wanted) {
  AllocatingCall call(backend, input, "input");
  const KernelMapRecipe recipe{{call.like(), call.view_of(input_table, "input's table")},
                               {call.view_of(output, "output"), call.view_of(output_table, "output's table")},
                               host_displacements(displacements, call.like()),
                               host_list(stride)};
  KernelMap map{{call.view_of(neighbors, "neighbors"), call.view_of(order, "order")}, {}, {}};
  call.run([&](const Allocator& allocator, const Context& context) {
    return complete_kernel_map(recipe, {wanted[0], wanted[1], wanted[2]}, &map, allocator, context);
  });
  if (neighbors.is_none()) {
    neighbors = call.array_of(map.forward.neighbors);
    order = call.array_of(map.forward.order);
  }
  const NeighborTable& backward = map.backward;
  return py::make_tuple(neighbors, order, backward.mirrored ? neighbors : call.array_of(backward.neighbors),
                        backward.mirrored ? order : call.array_of(backward.order), backward.mirrored,
                        call.array_of(map.pairs.inputs), call.array_of(map.pairs.outputs),
                        call.array_of(map.pairs.counts));
}

}  // namespace

void bind_maps(py::module_& module) {
  module.def("build_map", build_map);
  module.def("build_grid_map", build_grid_map);
  module.def("complete_kernel_map", complete_map);
}

}  // namespace fatops::python
