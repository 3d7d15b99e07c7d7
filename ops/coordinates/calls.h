// The calls behind fatops/coordinates.h, in the general forms that the cache of maps and recorded networks use: rows
// that only the device has counted, and several searches at once. They throw, and `function` is for FATOPS_LOG.
#pragma once

#include <vector>

#include "fatops/coordinates.h"

namespace fatops::detail::coordinates {

constexpr int64_t kMaxColumns = 1 << 10;
constexpr int64_t kMaxVolume = 1 << 20;
// Anything longer leaves int32 from every point, and adding this much to a product of two int32 cannot overflow.
constexpr int64_t kMaxDisplacement = int64_t{1} << 62;

// Each checks its argument first.
int64_t count_displacements(const View& displacements, int columns);
int64_t count_points(const CoordinateSource& source);

// For a point that is not finite or does not fit int32.
[[noreturn]] void reject_point(const CoordinateSource& source, int64_t point);

// With null `rows` it does not wait: it fills `map.count`, and `map.coordinates` may have fewer rows than there are
// points.
Status build(const char* function, const CoordinateSource& source, const CoordinateMap& map,
             const CoordinateIndices& indices, int64_t* rows, const Context& context);

// `count` is optional, as in `CoordinateSource`. Padding finds nothing.
Status locate(const char* function, const View& points, const View& count, const CoordinateMap& map, const View& cell,
              const View& rows, const View& weights, const Context& context);

// neighbors[r, j] is the row of `map` at  coordinates[r] * stride + displacements[j]  or, if `reversed`, at
// (coordinates[r] - displacements[j]) / stride.
struct Search {
  View coordinates;
  View count;  // Optional.
  CoordinateMap map;
  View displacements;
  View stride;  // Optional.
  bool reversed;
  View neighbors;
};

// `orders` is int32 [the rows of all searches], and receives each one's `NeighborTable::order` in turn. They share one
// sort, whose launches take longer than its work. Unless it `sorts`, any order may come back.
Status search(const char* function, const std::vector<Search>& searches, const View& orders, const Context& context,
              bool sorts = true);

}  // namespace fatops::detail::coordinates
