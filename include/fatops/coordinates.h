// Hash maps of integer coordinates, and the kernel maps between them.
//
// A coordinate is an int32 row (batch, x1 .. xD), for any D >= 1 and over the whole int32 range. Strides and
// displacements never touch the batch column, and a point beyond the ends of int32 is absent: nothing wraps round.
// Maps are views over the caller's contiguous arrays, on the device that holds the coordinates, and are repeatable.
#pragma once

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops {

/// The most points from which one map can be built.
constexpr int64_t kMaxPoints = int64_t{1} << 29;

/// The slots that the table of a map built from `points` points has: a power of two, at most half of it in use.
constexpr int64_t coordinate_table_size(int64_t points) {
  int64_t size = 16;
  while (size < 2 * points && size < 2 * kMaxPoints) size *= 2;
  return size;
}

/// An ordered set of unique coordinates.
struct CoordinateMap {
  View coordinates;  ///< int32 [rows, 1 + D].
  View table;        ///< int32 [coordinate_table_size(points)], opaque.
  /// Only in a map that was built with a capacity (see maps.h): int32 [2] on its device. The first entry is the number
  /// of rows that the map needs, which is an overflow if `coordinates` has fewer. Rows past it are padding, and hold
  /// -1. The second is -1, or the first point that was not finite or did not fit int32.
  View count = {};
};

/// The points that make a map: `coordinates`, or points derived from them.
struct CoordinateSource {
  View coordinates;  ///< int32 or int64 [n, 1 + D]; duplicates are allowed, values outside int32 are an error.
  /// Optional int64 [D] on the host. Each point is rounded down to a multiple of it, which gives a strided map.
  /// A cell of 0 takes the whole axis to 0.
  View cell;
  /// Optional int64 [K, D] on the host. The points are then the n * K sums, and those that are not multiples of
  /// `cell` are dropped rather than rounded, which gives a generated map.
  View displacements;
  /// Optional float64 [D] on the host. `coordinates` may then be floating-point: a position is divided by it, in fp32
  /// unless it is fp64 or an integer, and every column is rounded down. NaN and infinity are an error.
  View voxel_size = {};
  /// Optional uint8 [n]. Rows where it is 0 are dropped, which gives a pruned map.
  View keep = {};

  // For grids in which each level counts its own cells from 0, as a dense array does. A point is multiplied, displaced,
  // taken to its cell and compared with the bounds, in that order.

  View multiplier = {};   ///< Optional int64 [D] on the host, at least 1.
  bool in_cells = false;  ///< Divides the points by `cell`, once they are multiples of it.
  View bounds = {};       ///< Optional int64 [1 + D] on the host. Points outside 0 .. bounds - 1 are dropped.

  /// Takes the rows of `coordinates` by ascending batch index, so that the map's rows ascend too.
  bool by_batch = false;
  /// Rounds floating-point batch indices to the nearest integer, as `locate_points` does, and not down.
  bool nearest_batch = false;
  /// Optional int32 on the device, whose first element says how many rows of `coordinates` are in use.
  View count = {};
};

/// Optional results of `build_coordinate_map`, both int64 [points].
struct CoordinateIndices {
  View unique_index;  ///< Its first `*rows` entries: the first point that has each row's coordinate.
  View inverse;       ///< Each point's row, or -1 if the point was dropped.
};

/// Fills `map` with the unique points of `source` in order of first occurrence, and sets `*rows` to their number.
/// `map.coordinates` must have room for every point; cut it to `*rows` afterwards. Waits for the GPU once.
FATOPS_API Status build_coordinate_map(const CoordinateSource& source, const CoordinateMap& map,
                                       const CoordinateIndices& indices, int64_t* rows, const Context& context);

/// The most spatial axes for which `locate_points` finds every corner.
constexpr int64_t kMaxCornerAxes = 16;

/// Finds the rows of `map` around `points` [n, 1 + D], which may have any dtype but uint8. Batch indices are rounded
/// to the nearest integer, and positions down to a multiple of `cell` (int64 [D] on the host).
///
/// With `rows` int32 [n, 1], writes the row of each point's cell, or -1; a cell of 0 takes the whole axis to 0.
/// With `rows` int32 [n, 2 ** D] and floating-point `weights` of that shape, writes the rows of the cell's corners,
/// first axis fastest, and their multilinear weights. An absent corner has -1 and 0, as have all those of a point that
/// is not finite or not within int32.
FATOPS_API Status locate_points(const View& points, const CoordinateMap& map, const View& cell, const View& rows,
                                const View& weights, const Context& context);

/// For each row of one map, its neighbours in another.
struct NeighborTable {
  View neighbors;  ///< int32 [rows, K]: the other map's row, or -1.
  View order;      ///< int32 [rows]: the rows, with those that have the same neighbours present side by side.
  /// Column K - 1 - j serves offset j. A map onto itself with a symmetric kernel is so its own reverse.
  bool mirrored = false;
};

/// Fills `table`: `neighbors[r, j]` is the row of `map` at `coordinates[r] + displacements[j]`.
/// `coordinates` is int32 [rows, 1 + D]; `displacements` is int64 [K, D] on the host.
FATOPS_API Status find_neighbors(const View& coordinates, const CoordinateMap& map, const View& displacements,
                                 const NeighborTable& table, const Context& context);

/// The entries of a neighbour table that are present, offset by offset.
struct PairLists {
  View inputs;   ///< int32 [K, capacity]: the neighbours.
  View outputs;  ///< int32 [K, capacity]: the table's rows, ascending.
  View counts;   ///< int32 [K]: the length of each list.
};

/// Fills `pairs` from `neighbors`. The smaller of the two maps' sizes is always enough capacity; longer lists are cut.
FATOPS_API Status list_pairs(const View& neighbors, const PairLists& pairs, const Context& context);

/// Which input row meets which output row under each of K kernel offsets.
struct KernelMap {
  NeighborTable forward;   ///< Output rows to input rows.
  NeighborTable backward;  ///< Input rows to output rows. Only the features' gradient needs it.
  PairLists pairs;         ///< Only the weight's gradient needs it.

  /// The map of the transposed convolution, over the same arrays.
  constexpr KernelMap transposed() const { return {backward, forward, {pairs.outputs, pairs.inputs, pairs.counts}}; }
};

}  // namespace fatops
