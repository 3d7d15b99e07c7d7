// Coordinate maps and kernel maps that get their arrays from an allocator, with as few waits for the GPU as their
// sizes allow. Python's maps, those of owned_maps.h and those of recorded networks are all built by this code.
//
// Nothing here names a map or decides which one a layer lands on. The caller keeps the results, and hands a kernel map
// back to have more of it built.
#pragma once

#include "fatops/allocator.h"
#include "fatops/coordinates.h"

namespace fatops {

/// How to make one map.
struct MapRecipe {
  CoordinateSource source;
  /// An earlier recipe of the same call, whose map takes the place of `source.coordinates`; or -1.
  int32_t parent = -1;
  bool wants_indices = false;
  /// The rows to which the map is padded, or fewer if it has fewer points; or -1 for exactly those that it needs.
  int64_t capacity = -1;
};

/// What a recipe gives.
struct BuiltMap {
  CoordinateMap map;
  CoordinateIndices indices;  ///< If they were wanted.
};

/// Builds `maps[i]` from `recipes[i]`, for i below `count`.
///
/// It waits for the GPU once for all the maps, and once more before each generated map that has a parent. If every
/// recipe has a capacity it does not wait at all, and each `map.count` reports overflow and bad coordinates.
FATOPS_API Status build_coordinate_maps(const MapRecipe* recipes, BuiltMap* maps, int32_t count,
                                        const Allocator& allocator, const Context& context);

/// A convolution in which `output` row u reads the `input` rows at `u * stride + displacements[j]`.
/// For a transposed one, describe the way from the fine to the coarse side, and take `KernelMap::transposed`.
struct KernelMapRecipe {
  CoordinateMap input;
  CoordinateMap output;
  View displacements;  ///< int64 [K, D] on the host.
  View stride = {};    ///< Optional int64 [D] on the host, for levels that count their own cells.
};

/// Members of a `KernelMap`.
struct KernelMapParts {
  bool forward = true;
  bool backward = true;
  bool pairs = true;
};

/// Builds the `wanted` parts that `*map` lacks, with no wait. Pairs need the forward table, and a map onto itself with
/// a symmetric kernel uses that as its backward table too. Padding has no neighbours, and is -1 in a table's `order`.
FATOPS_API Status complete_kernel_map(const KernelMapRecipe& recipe, const KernelMapParts& wanted, KernelMap* map,
                                      const Allocator& allocator, const Context& context);

}  // namespace fatops
