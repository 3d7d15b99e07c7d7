// Coordinate maps, kernel maps and row links that allocate and own their arrays.
#pragma once

#include <utility>
#include <vector>

#include "fatops/array.h"
#include "fatops/maps.h"
#include "fatops/reduce_rows.h"

namespace fatops {

/// The displacements of a cubic kernel as a host array [size ** dimension, dimension], first axis fastest.
/// An odd `size` is centred and an even one starts at 0. `step` is the dilation times the finer tensor stride.
inline Array cube_displacements(int64_t dimension, int64_t size, int64_t step = 1) {
  if (dimension < 1 || size < 1) {
    throw std::invalid_argument("fatops::cube_displacements: dimension and size must be at least 1");
  }
  int64_t volume = 1;
  for (int64_t axis = 0; axis < dimension; ++axis) {
    if (__builtin_mul_overflow(volume, size, &volume) || volume > kMaxPoints) {
      throw std::invalid_argument("fatops::cube_displacements: size ** dimension must be at most 2 ** 29");
    }
  }
  std::vector<int64_t> values;
  for (int64_t offset = 0; offset < volume; ++offset) {
    for (int64_t axis = 0, rest = offset; axis < dimension; ++axis, rest /= size) {
      values.push_back((rest % size - (size % 2 == 1 ? size / 2 : 0)) * step);
    }
  }
  return Array::from_host(values.data(), DType::i64, Device::cpu(), {volume, dimension});
}

/// An `Allocator` that makes an `Array` for each request, and keeps them all.
class ArrayAllocator {
 public:
  Allocator allocator() { return {allocate, this}; }

  /// The array that holds `view`, cut to its rows.
  Array array_of(const View& view) const {
    for (const Array& array : arrays_) {
      if (array.view().data == view.data) return array.first_rows(view.sizes[0]);
    }
    return {view.dtype, view.device, {view.sizes, view.sizes + view.rank}};  // An empty one has no memory.
  }

 private:
  static void* allocate(const View& form, void* state) {
    try {
      const std::vector<int64_t> sizes(form.sizes, form.sizes + form.rank);
      return static_cast<ArrayAllocator*>(state)->arrays_.emplace_back(form.dtype, form.device, sizes).view().data;
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  std::vector<Array> arrays_;
};

/// A `CoordinateMap` with its arrays.
struct OwnedCoordinateMap {
  Array coordinates;
  Array table;
  Array unique_index;
  Array inverse;

  /// Builds the map of `source` on its device.
  OwnedCoordinateMap(Runner& run, const CoordinateSource& source) {
    const MapRecipe recipe{source, -1, true};
    BuiltMap built;
    ArrayAllocator memory;
    run(build_coordinate_maps, &recipe, &built, 1, memory.allocator());
    coordinates = memory.array_of(built.map.coordinates);
    table = memory.array_of(built.map.table);
    unique_index = memory.array_of(built.indices.unique_index);
    inverse = memory.array_of(built.indices.inverse);
  }

  int64_t rows() const { return coordinates.view().sizes[0]; }
  operator CoordinateMap() const { return {coordinates, table}; }
};

/// A `KernelMap` with its arrays.
class OwnedKernelMap {
 public:
  /// Pairs each `output` row u with the `input` rows at `u + displacements[j]` (int64 [K, D] on the host). By default
  /// it is complete for the forward pass and both gradients; `{true, false, false}` is enough for inference.
  /// For a transposed convolution, build the map from the fine to the coarse side and take `map().transposed()`.
  OwnedKernelMap(Runner& run, const OwnedCoordinateMap& input, const OwnedCoordinateMap& output,
                 const Array& displacements, const KernelMapParts& parts = {}) {
    run(complete_kernel_map, KernelMapRecipe{input, output, displacements}, parts, &map_, memory_.allocator());
  }

  const KernelMap& map() const { return map_; }
  operator const KernelMap&() const { return map_; }

 private:
  KernelMap map_;
  ArrayAllocator memory_;
};

/// `RowLinks` with their arrays, complete for both directions.
struct OwnedRowLinks {
  Array targets;
  Array weights;
  Array starts;
  Array entries;

  /// Groups `table` (int32 [n, K]), whose values are below `target_rows`.
  OwnedRowLinks(Runner& run, Array table, int64_t target_rows, Array link_weights = {})
      : targets(std::move(table)),
        weights(std::move(link_weights)),
        starts(DType::i32, run.device(), {target_rows + 1}),
        entries(DType::i32, run.device(), {targets.view().count()}) {
    run(group_links, *this);
  }

  operator RowLinks() const { return {targets, weights, starts, entries}; }
};

}  // namespace fatops
