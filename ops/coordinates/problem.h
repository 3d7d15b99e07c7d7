// Checked calls on coordinates, and the per-point rules that the CPU and the GPU share.
#pragma once

#include <cmath>
#include <vector>

#include "coordinates/hash_table.h"
#include "core/call.h"

namespace fatops::detail::coordinates {

// Stands for any value that int32 cannot hold, NaN included.
constexpr int64_t kOutside = int64_t{1} << 40;

FATOPS_INLINE bool fits_int32(int64_t value) { return value == static_cast<int32_t>(value); }

FATOPS_INLINE int64_t round_down(double value) {
  return value >= -0x1p31 && value < 0x1p31 ? static_cast<int64_t>(floor(value)) : kOutside;
}

// How far `value` lies above a multiple of `cell`. Unlike `floor_mod`, it cannot overflow at the lower end of int32.
FATOPS_INLINE int32_t excess_over_cell(int64_t value, int64_t cell) {
  const int32_t remainder = static_cast<int32_t>(value) % static_cast<int32_t>(cell);
  return remainder < 0 ? remainder + static_cast<int32_t>(cell) : remainder;
}

// Integers or floating-point numbers, chosen at run time.
struct AnyNumbers {
  void* data;
  DType dtype;

  FATOPS_INLINE bool is_integer() const { return dtype == DType::i32 || dtype == DType::i64; }
  FATOPS_INLINE int64_t integer(int64_t index) const {
    return dtype == DType::i64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
  FATOPS_INLINE double real(int64_t index) const {
    return is_integer() ? static_cast<double>(integer(index)) : AnyFloats{data, dtype}.load<double>(index);
  }
};

// The rows in use of an array that may be padded, whose count only the device knows.
struct RowsInUse {
  int64_t room;
  const int32_t* count;  // Null if all are.

  FATOPS_INLINE bool has(int64_t row) const { return row < room && (count == nullptr || row < *count); }
};

struct BuildProblem {
  AnyNumbers source;
  RowsInUse source_rows;
  const uint8_t* keep;
  int64_t points;
  int columns;
  int copies;  // Points per source row.
  // [D], [copies, D], [D], [D] and [1 + D], or null. On the host until a GPU kernel unpacks them.
  const int64_t* cell;
  const int64_t* displacements;
  const double* voxel_size;
  const int64_t* multiplier;
  const int64_t* bounds;
  bool in_cells;
  bool nearest_batch;
  bool by_batch;
  const int32_t* visits;  // With `by_batch`, the source rows in the order in which they are taken.

  int64_t capacity;  // The rows of `coordinates`.
  int32_t* count;    // As `CoordinateMap::count`. If it is null, the host waits for a `BuildResult`.
  int32_t* coordinates;
  HashTable table;
  int64_t* unique_index;
  int64_t* inverse;

  enum class Outcome : uint8_t { kept, dropped, out_of_range };

  FATOPS_INLINE int64_t source_value(int64_t index, int column) const {
    if (voxel_size == nullptr) return source.integer(index);
    const double value = source.real(index), size = column > 0 ? voxel_size[column - 1] : 1;
    if (column == 0 && nearest_batch) return round_down(value + 0.5);
    // Dividing as the caller's array library would puts points on a voxel's border on the same side.
    const bool is_wide = source.is_integer() || source.dtype == DType::f64;
    return round_down(is_wide ? value / size : static_cast<float>(value) / static_cast<float>(size));
  }

  // Sorts as the row's batch index does, with padding last.
  FATOPS_INLINE uint32_t batch_key(int64_t row) const {
    return source_rows.has(row) ? static_cast<uint32_t>(source_value(row * columns, 0)) ^ 0x80000000U : UINT32_MAX;
  }

  // The caller's number for the point that is taken at `position`.
  FATOPS_INLINE uint32_t point_at(uint32_t position) const {
    return visits == nullptr ? position : visits[position / copies] * copies + position % copies;
  }

  // Writes the coordinate of point `index`.
  FATOPS_INLINE Outcome make_point(uint32_t index, int32_t* point) const {
    const int64_t row = index / copies;
    if (!source_rows.has(row) || (keep != nullptr && keep[row] == 0)) return Outcome::dropped;
    bool is_kept = true;
    for (int column = 0; column < columns; ++column) {
      int64_t value = source_value(row * columns + column, column);
      if (!fits_int32(value)) return Outcome::out_of_range;
      if (column > 0) is_kept &= move(value, column - 1, index % copies);
      if (bounds != nullptr) is_kept &= value >= 0 && value < bounds[column];
      point[column] = static_cast<int32_t>(value);
    }
    return is_kept ? Outcome::kept : Outcome::dropped;
  }

  // Takes a position along one axis to the new map's grid. Returns false if it has no place there.
  FATOPS_INLINE bool move(int64_t& value, int axis, int64_t copy) const {
    if (multiplier != nullptr) value *= multiplier[axis];
    if (displacements != nullptr) value += displacements[copy * (columns - 1) + axis];
    if (!fits_int32(value)) return false;
    if (cell == nullptr) return true;
    if (cell[axis] == 0) {
      value = 0;
      return true;
    }
    const int32_t excess = excess_over_cell(value, cell[axis]);
    value = in_cells ? floor_div(static_cast<int32_t>(value), static_cast<int32_t>(cell[axis])) : value - excess;
    return fits_int32(value) && (displacements == nullptr || excess == 0);
  }
};

struct BuildResult {
  int64_t rows = 0;
  int64_t first_bad_point = -1;  // One whose source row has a value outside int32.
};

// Which offset each bit of a row's neighbour mask stands for. The longest displacements are the rarest, and as the
// highest bits they leave a tile of a scan's rows an eighth fewer offsets. Beyond 32 offsets, bit j stands for every
// offset j modulo 32.
struct MaskBits {
  uint32_t planes[5];  // Of the offsets' numbers, so that a warp's lanes read the same words.

  FATOPS_INLINE int offset_of(int bit) const {
    uint32_t offset = 0;
    for (int plane = 0; plane < 5; ++plane) offset |= (planes[plane] >> bit & 1) << plane;
    return static_cast<int>(offset);
  }
};

// A displaced point on a grid that counts in other cells: `stride` times as fine or, if `divides`, as coarse.
struct RescaledPoint {
  const int32_t* values;
  int columns;
  const int64_t* shift;
  const int64_t* stride;
  bool divides;

  FATOPS_INLINE int64_t at(int column) const {
    if (column == 0) return values[0];
    const int64_t step = stride[column - 1];
    if (!divides) return values[column] * step + shift[column - 1];
    const int64_t value = values[column] + shift[column - 1];
    return value % step == 0 ? value / step : kOutside;
  }
};

struct SearchProblem {
  const int32_t* queries;
  RowsInUse rows;
  int columns;
  int volume;
  const int64_t* displacements;
  const int64_t* stride;  // [D] or null; see `RescaledPoint`.
  bool divides;
  const int32_t* keys;
  int64_t key_rows;
  HashTable table;
  int32_t* neighbors;
  MaskBits bits;

  FATOPS_INLINE int find(int64_t row, int offset) const {
    const int32_t* query = queries + row * columns;
    const int64_t* shift = displacements + int64_t{offset} * (columns - 1);
    if (stride != nullptr) return table.find(RescaledPoint{query, columns, shift, stride, divides}, keys, key_rows);
    return table.find(Point{query, columns, shift}, keys, key_rows);
  }
};

// Searches whose rows are ordered by one sort. `orders` has each one's rows in turn, with -1 for padding.
struct SearchBatch {
  std::vector<SearchProblem> searches;
  int64_t rows;
  int32_t* orders;
  bool sorts;  // Otherwise a GPU leaves the rows in their own order.
};

// A corner of the cell that holds a point. Bit a of `corner` picks the upper end of axis a.
struct CellCorner {
  AnyNumbers points;
  int64_t first;
  int columns;
  const int64_t* cell;
  int corner;

  FATOPS_INLINE int64_t at(int column) const {
    const int64_t value = points.is_integer() ? points.integer(first + column)
                                              : round_down(points.real(first + column) + (column == 0 ? 0.5 : 0));
    if (column == 0 || !fits_int32(value)) return value;
    const auto size = static_cast<int32_t>(cell[column - 1]);
    if (size == 0) return 0;
    const bool is_upper = corner != 0 && (corner >> (column - 1) & 1) != 0;
    return value - excess_over_cell(value, size) + (is_upper ? size : 0);
  }

  FATOPS_INLINE double weight() const {
    double product = 1;
    for (int column = 1; column < columns; ++column) {
      const double distance = fabs(points.real(first + column) - static_cast<double>(at(column)));
      product *= 1 - distance / static_cast<double>(cell[column - 1]);
    }
    return product;
  }
};

struct LocateProblem {
  AnyNumbers points;
  RowsInUse in_use;
  int64_t corners;  // Of all points.
  int columns;
  int corner_bits;
  const int64_t* cell;
  const int32_t* keys;
  int64_t key_rows;
  HashTable table;
  int32_t* rows;
  AnyFloats weights;

  FATOPS_INLINE void locate(int64_t index) const {
    const int64_t point = index >> corner_bits;
    const CellCorner corner{points, point * columns, columns, cell, static_cast<int>(index - (point << corner_bits))};
    const int row = in_use.has(point) ? table.find(corner, keys, key_rows) : -1;
    rows[index] = row;
    if (weights) weights.store(index, row < 0 ? 0 : corner.weight());
  }
};

// Rows are ordered by the rank of their neighbour mask in the Gray code, where adjacent masks differ in one bit, so a
// tile of rows lacks most offsets altogether.
FATOPS_INLINE uint32_t gray_rank(uint32_t mask) {
  for (int shift = 1; shift < 32; shift *= 2) mask ^= mask >> shift;
  return mask;
}

struct PairProblem {
  const int32_t* neighbors;
  int64_t rows;
  int volume;
  int64_t capacity;
  int32_t* inputs;
  int32_t* outputs;
  int32_t* counts;

  FATOPS_INLINE void put(int offset, int64_t position, int32_t input, int64_t output) const {
    if (position >= capacity) return;
    inputs[offset * capacity + position] = input;
    outputs[offset * capacity + position] = static_cast<int32_t>(output);
  }
};

// Hashing is bound by memory latency, not arithmetic, so the host has one form for every instruction set.
BuildResult build_on_host(BuildProblem problem, Call& call);
void search_on_host(const SearchBatch& batch, Call& call);
void locate_on_host(const LocateProblem& problem, Call& call);
void list_pairs_on_host(const PairProblem& problem, Call& call);

BuildResult build_cuda(BuildProblem problem, Call& call);
void search_cuda(const SearchBatch& batch, Call& call);
void locate_cuda(const LocateProblem& problem, Call& call);
void list_pairs_cuda(const PairProblem& problem, Call& call);

}  // namespace fatops::detail::coordinates
