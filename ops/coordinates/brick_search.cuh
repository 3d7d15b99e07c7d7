// A long search in 3-D with no stride, through an index of bricks.
#pragma once

#include <optional>
#include <vector>

#include "coordinates/brick_index.cuh"
#include "coordinates/host_tables.cuh"
#include "coordinates/sort_input.cuh"

namespace fatops::detail::coordinates {

// A search's offsets, as cells of bricks.
struct BrickWindow {
  CellSpacing spacing;
  int32_t lowest[3];  // Along each axis, the least displacement,
  int32_t widths[3];  // and the cells from there to the greatest.
  int32_t sides[3];   // The bricks that those cells can reach.

  FATOPS_INLINE int bricks() const { return sides[0] * sides[1] * sides[2]; }
};

struct BrickSearch {
  BrickWindow window;
  std::vector<int64_t> places;  // Each offset's `Places`, counted from the window's lowest cell.
  BrickIndexBuilder builder;

  // Nothing if the map's own table is quicker, or the window is too wide. Otherwise it reserves its workspace.
  static std::optional<BrickSearch> plan(const SearchProblem& problem, Call& call);

  // After the index is built. `parcel` has `places`.
  void run(const SearchProblem& problem, const Parcel& parcel, const SortInput& sort, PdlChain& chain,
           const Call& call) const;
};

}  // namespace fatops::detail::coordinates
