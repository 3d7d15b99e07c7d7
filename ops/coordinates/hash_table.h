// The coordinate hash table, laid out alike on every device: open addressing with linear probing.
//
// A slot holds a row number in its low bits and, in the others, bits of that row's hash. The keys stay in the array of
// coordinates, so any dimension works, and the tag settles nearly every miss without reading them.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::coordinates {

constexpr uint32_t kEmpty = 0xffffffffU;

// A coordinate, displaced on its spatial axes if `shift` is given.
struct Point {
  const int32_t* values;
  int columns;
  const int64_t* shift = nullptr;

  FATOPS_INLINE int64_t at(int column) const {
    return values[column] + (shift != nullptr && column > 0 ? shift[column - 1] : 0);
  }
};

// These take a `Point`, or anything else with `columns` and `at`. One that leaves int32 hashes like another, but equals
// none.
template <typename AnyPoint>
FATOPS_INLINE bool equals(const AnyPoint& point, const int32_t* other) {
  bool same = true;
  for (int column = 0; column < point.columns; ++column) same &= point.at(column) == other[column];
  return same;
}

// Each column is mixed in fully, so that lattices and lines spread like random points.
template <typename AnyPoint>
FATOPS_INLINE uint64_t hash_of(const AnyPoint& point) {
  uint64_t state = 0x243f6a8885a308d3ULL;
  for (int column = 0; column < point.columns; ++column) {
    state = (state ^ static_cast<uint32_t>(point.at(column))) * 0x9e3779b97f4a7c15ULL;
    state ^= state >> 32;
  }
  return state * 0xd6e8feb86659fd93ULL;
}

struct HashTable {
  uint32_t* slots;
  uint32_t last;  // The number of slots less 1. Rows are at most half of that, so no entry equals kEmpty.

  FATOPS_INLINE uint32_t home(uint64_t hash) const { return static_cast<uint32_t>(hash >> 32) & last; }
  FATOPS_INLINE uint32_t tag(uint64_t hash) const { return static_cast<uint32_t>(hash) & ~last; }
  FATOPS_INLINE uint32_t row_of(uint32_t entry) const { return entry & last; }

  // The row of `keys` that equals `point`, or -1. A table that is not this library's cannot make it loop or stray.
  template <typename AnyPoint>
  FATOPS_INLINE int find(const AnyPoint& point, const int32_t* keys, int64_t rows) const {
    const uint64_t hash = hash_of(point);
    for (uint32_t probe = 0; probe <= last; ++probe) {
      const uint32_t entry = slots[(home(hash) + probe) & last];
      if (entry == kEmpty) break;
      const uint32_t row = entry ^ tag(hash);
      if (row < rows && equals(point, keys + int64_t{row} * point.columns)) return static_cast<int>(row);
    }
    return -1;
  }

  // Enters row `row` of `keys` and returns its slot, which ends up with the lowest of the rows that are equal.
  // `Exchange` gives compare_and_swap and keep_lower: atomic on a GPU, plain on the CPU.
  template <typename Exchange>
  FATOPS_INLINE uint32_t insert(const int32_t* keys, int columns, uint32_t row) const {
    return insert<Exchange>(Point{keys + int64_t{row} * columns, columns}, keys, row);
  }

  // The same, under a `point` that the row equals.
  template <typename Exchange, typename AnyPoint>
  FATOPS_INLINE uint32_t insert(const AnyPoint& point, const int32_t* keys, uint32_t row) const {
    const uint64_t hash = hash_of(point);
    for (uint32_t slot = home(hash);; slot = (slot + 1) & last) {
      const uint32_t entry = Exchange::compare_and_swap(slots + slot, kEmpty, tag(hash) | row);
      if (entry == kEmpty) return slot;
      const uint32_t other = entry ^ tag(hash);
      if (other > last || !equals(point, keys + int64_t{other} * point.columns)) continue;
      if (row < other) Exchange::keep_lower(slots + slot, tag(hash) | row);
      return slot;
    }
  }
};

}  // namespace fatops::detail::coordinates
