// The small jobs at the end of a frame: dense outputs, the report, and the padding of results. Each is a function of
// one index, so that it serves either kind of device.
#pragma once

#include <cmath>

#include "coordinates/problem.h"
#include "fatops/network.h"
#include "sparse_network/pointwise.h"

namespace fatops::detail::network {

constexpr int kMaxMaps = 64;

// In the second entry of a map's count.
constexpr int32_t kOutsideDense = -2;

// Where the rows of a map go in a contiguous array [B, C, X1 .. XD].
struct DenseGrid {
  static constexpr int kMaxColumns = kMaxRank - 1;

  const int32_t* coordinates;
  coordinates::RowsInUse rows;
  int columns;
  int64_t channels;
  // The batch index first.
  int64_t sizes[kMaxColumns];
  int64_t origin[kMaxColumns];
  int64_t step[kMaxColumns];

  // The element that an item's channel 0 has for the row, or -1 if it is outside.
  FATOPS_INLINE int64_t element_of(int64_t row) const {
    int64_t element = 0;
    FATOPS_KEEP_LOOP
    for (int column = 0; column < columns; ++column) {
      const int64_t distance = coordinates[row * columns + column] - origin[column];
      if (distance < 0 || distance / step[column] >= sizes[column]) return -1;
      element = (element * sizes[column] + distance / step[column]) * (column == 0 ? channels : 1);
    }
    return element;
  }
};

// For each row. It runs before the host waits for the maps, so that the fault needs no wait of its own.
struct CheckDense {
  DenseGrid grid;
  int32_t* mark;

  FATOPS_INLINE void operator()(int64_t row) const {
    if (grid.rows.has(row) && grid.element_of(row) < 0 && *mark == -1) *mark = kOutsideDense;
  }
};

// For each row and run of channels.
struct ScatterDense {
  static constexpr int kRun = 16;

  DenseGrid grid;
  int64_t cells_per_item;
  Matrix features;
  AnyFloats result;

  FATOPS_INLINE void operator()(int64_t index) const {
    const int64_t row = index % grid.rows.room, first = index / grid.rows.room * kRun;
    const int64_t element = grid.rows.has(row) ? grid.element_of(row) : -1;
    FATOPS_KEEP_LOOP
    for (int64_t channel = first; element >= 0 && channel < lesser(first + kRun, grid.channels); ++channel) {
      result.store(element + channel * cells_per_item,
                   features.elements.load<double>(row * features.row_stride + channel * features.channel_stride));
    }
  }
};

// Once. Fills `Frame::report`.
struct WriteReport {
  coordinates::RowsInUse points;
  int maps;
  const int32_t* counts;
  int32_t rooms[kMaxMaps];
  int32_t* report;
  uint64_t distinct = 0;  // A bit for each map with `Map::distinct`.

  FATOPS_INLINE void operator()(int64_t) const {
    const bool has_too_many = points.count != nullptr && (*points.count < 0 || *points.count > points.room);
    FrameFault fault = has_too_many ? FrameFault::overflow : FrameFault::none;
    FATOPS_KEEP_LOOP
    for (int64_t map = 0; map < maps; ++map) {
      const int32_t rows = counts[2 * map], mark = counts[2 * map + 1];
      report[1 + map] = rows;
      if (fault != FrameFault::none) continue;
      if ((distinct >> map & 1) != 0 && points.has(rows)) fault = FrameFault::repeated_cell;
      if (rows > rooms[map]) fault = FrameFault::overflow;
      if (mark != -1) fault = mark == kOutsideDense ? FrameFault::outside_dense : FrameFault::bad_coordinate;
    }
    report[0] = static_cast<int32_t>(fault);
  }
};

// For each row of a padded result. Nothing that overflowed may pass for a result.
struct SealOutput {
  const int32_t* report;
  coordinates::RowsInUse rows;
  int64_t channels;
  Matrix result;

  FATOPS_INLINE void operator()(int64_t row) const {
    const bool has_failed = report[0] != static_cast<int32_t>(FrameFault::none);
    if (!has_failed && rows.has(row)) return;
    FATOPS_KEEP_LOOP
    for (int64_t channel = 0; channel < channels; ++channel)
      result.elements.store(row * result.row_stride + channel * result.channel_stride, has_failed ? NAN : 0.F);
  }
};

template <typename Job>
void for_each_cuda(const Job& job, int64_t count, const Call& call);
void clear_cuda(void* data, int64_t bytes, const Call& call);

}  // namespace fatops::detail::network
