// An order of a pyramid's pixels in which any run is one compact part of the picture, on all levels at once.
//
// An encoder's queries are these pixels, and sample near their own places. So a coarse level's queries find the fine
// levels' pixels in the cache only if they come right after the fine queries of the same place. The picture is cut into
// bands, and each band into tiles. A tile's pixels go level by level, and column by column.
#pragma once

#include "deform_attn/levels.cuh"

namespace fatops::detail::deform_attn {

// For levels that lie end to end.
class TileOrder {
 public:
  // A tile has `rows` and `columns` on the finest level.
  __device__ TileOrder(const Level* levels, int count, int rows, int columns) : levels_(levels), count_(count) {
    int height = 1, width = 1;
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      height = max(height, levels[index].height);
      width = max(width, levels[index].width);
    }
    down_.step = ceil_div(rows * kWhole, height);
    across_.step = ceil_div(columns * kWhole, width);
  }

  __device__ int pixel_at(int position, int pixels) const {
    const int band = find(down_, position, pixels,
                          [&](int part, const Level& level) { return down_.edge(part, level.height) * level.width; });
    const auto rows_of = [&](const Level& level) {
      return down_.edge(band + 1, level.height) - down_.edge(band, level.height);
    };
    const int band_pixels = sum_over_levels([&](const Level& level) { return rows_of(level) * level.width; });
    const int tile = find(across_, position, band_pixels, [&](int part, const Level& level) {
      return across_.edge(part, level.width) * rows_of(level);
    });
#pragma unroll 1
    for (const Level* level = levels_;; ++level) {
      const int rows = rows_of(*level), left = across_.edge(tile, level->width);
      const int size = rows * (across_.edge(tile + 1, level->width) - left);
      if (position < size)
        return level->start + (down_.edge(band, level->height) + position % rows) * level->width + left +
               position / rows;
      position -= size;
    }
  }

 private:
  static constexpr int kWholeBits = 16;
  static constexpr int kWhole = 1 << kWholeBits;

  // Cuts an axis of every level at the same fractions.
  struct Cuts {
    int step;

    __device__ __forceinline__ int edge(int part, int size) const {
      return static_cast<int>(uint64_t{static_cast<uint32_t>(min(part * step, kWhole))} * static_cast<uint32_t>(size) >>
                              kWholeBits);
    }
  };

  template <typename Term>
  __device__ __forceinline__ int sum_over_levels(const Term& term) const {
    int sum = 0;
#pragma unroll 1
    for (int index = 0; index < count_; ++index) sum += term(levels_[index]);
    return sum;
  }

  // Returns the part that holds `position` of `total`, and leaves the position within it. `before(part, level)` counts
  // a level's pixels in the earlier parts. Edges are rounded down, so the search can start at the proportional part.
  template <typename Before>
  __device__ __forceinline__ int find(const Cuts& cuts, int& position, int total, const Before& before) const {
    constexpr float kJustUnderWhole = kWhole - 1;  // So that rounding cannot start it too late.
    auto part = static_cast<int>(kJustUnderWhole * static_cast<float>(position) /
                                 (static_cast<float>(total) * static_cast<float>(cuts.step)));
    int first = 0;
#pragma unroll 1
    for (;; ++part) {
      const int start = sum_over_levels([&](const Level& level) { return before(part, level); });
      if (start > position) break;
      first = start;
    }
    position -= first;
    return part - 1;
  }

  const Level* levels_;
  int count_;
  Cuts down_;
  Cuts across_;
};

}  // namespace fatops::detail::deform_attn
