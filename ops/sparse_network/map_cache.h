// The coordinate maps of one call, which share their waits for the GPU.
//
// A map is queued with room for as many rows as it can have, and its count stays on the device, where the maps that
// derive from it read it. `settle` then fetches all the counts at once and cuts the maps to size.
#pragma once

#include <array>
#include <vector>

#include "fatops/maps.h"
#include "sparse_network/supplies.h"

namespace fatops::detail::network {

class MapCache {
 public:
  // For up to `most` maps. If `is_padded`, every recipe has a capacity and nothing ever waits.
  MapCache(Supplies& supplies, int most, bool is_padded);

  // The recipe's host arrays are needed only during the call. Its indices lie in the pool, if there is one, and so does
  // the rest unless the map `is_result`.
  const BuiltMap& add(const MapRecipe& recipe, bool is_result);

  // Throws if a coordinate was bad.
  void settle();

  const BuiltMap& operator[](int index) const { return entries_[index].built; }

  // int32 [most, 2] on the device: every map's `CoordinateMap::count`.
  const View& counts() const { return counts_; }
  // The second entry of a settled map's count, in which a kernel of the caller may have left a mark below -1.
  int32_t mark_of(int index) const { return fetched_[index][1]; }

 private:
  struct Entry {
    MapRecipe recipe;
    BuiltMap built;
  };

  Supplies& supplies_;
  bool is_padded_;
  View counts_;
  std::vector<Entry> entries_;
  std::vector<std::array<int32_t, 2>> fetched_;  // Of the maps that are settled.
};

}  // namespace fatops::detail::network
