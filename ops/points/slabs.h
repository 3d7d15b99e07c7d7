// The index of ball query.
//
// Each axis is cut into slabs one radius thick, numbered modulo 64 so that no bounds are needed. For each slab, a
// bitmap marks the points that are within a radius of it. The AND of a centre's three bitmaps holds its neighbours and
// few others, and it is in the order of their indices, so the search needs no sort and ends at the Kth.
#pragma once

#include "points/problem.h"

namespace fatops::detail::points {

class Slabs {
 public:
  static constexpr int kPerAxis = 64;
  static constexpr int kBitmaps = 3 * kPerAxis;
  static constexpr int kWordBits = 32;
  static constexpr int kTileWords = 16;  // A bitmap is whole tiles, each of which is built at once.
  static constexpr int kTilePoints = kTileWords * kWordBits;

  struct Range {
    int begin;
    int end;
  };

  // Reserves workspace, so it belongs before `Call::start`.
  FATOPS_HOST_INLINE Slabs(const BallQuery& problem, Call& call)
      : radius_(problem.radius),
        scale_(1 / problem.radius),
        tiles_(ceil_div(problem.points.total, kTilePoints)),
        words_(call.scratch<uint32_t>(int64_t{kBitmaps} * kTileWords * tiles_)),
        starts_(call.scratch<int32_t>(2 * (problem.batch + 1))) {}

  FATOPS_INLINE int tiles() const { return tiles_; }
  FATOPS_INLINE uint32_t* bitmap(int number) const { return words_ + int64_t{number} * kTileWords * tiles_; }
  FATOPS_INLINE const uint32_t* bitmap_at(int axis, float position) const {
    return bitmap(axis * kPerAxis + (slab(position) & (kPerAxis - 1)));
  }

  // Calls `mark(number)` for each bitmap that holds `point`. A centre in reach lies between the two rounded ends.
  template <typename Mark>
  FATOPS_INLINE void for_each_bitmap(const Point& point, const Mark& mark) const {
    const auto along = [&](int axis, float position) {
      const int first = slab(position - radius_), last = lesser(slab(position + radius_), first + kPerAxis - 1);
      FATOPS_KEEP_LOOP
      for (int each = first; each <= last; ++each) mark(axis * kPerAxis + (each & (kPerAxis - 1)));
    };
    along(0, point.x), along(1, point.y), along(2, point.z);
  }

  // Notes where each cloud starts, among the points for `side` 0 and among the centres for 1.
  FATOPS_INLINE void find_starts(const BallQuery& problem, int side) const {
    const Clouds clouds = side == 0 ? problem.points : problem.centres;
    if (clouds.counts.data == nullptr) return;
    int start = starts_[side] = 0;
    FATOPS_KEEP_LOOP
    for (int item = 0; item < problem.batch; ++item) {
      start += static_cast<int>(lesser<int64_t>(greater<int64_t>(clouds.counts[item], 0), clouds.total - start));
      starts_[2 * item + 2 + side] = start;
    }
  }

  // The points of the cloud that `centre` belongs to.
  FATOPS_INLINE Range cloud_of(const BallQuery& problem, int centre) const {
    if (problem.points.counts.data == nullptr) {
      const int size = problem.points.total / problem.batch, item = centre / (problem.centres.total / problem.batch);
      return {item * size, (item + 1) * size};
    }
    int item = 0;
    for (int beyond = problem.batch; item < beyond;) {
      const int middle = (item + beyond) / 2;
      centre < starts_[2 * middle + 3] ? beyond = middle : item = middle + 1;
    }
    return item < problem.batch ? Range{starts_[2 * item], starts_[2 * item + 2]} : Range{0, 0};
  }

 private:
  // Monotonic, with NaN in the lowest.
  FATOPS_INLINE int slab(float position) const {
    constexpr float kFurthest = 1 << 29;
    return static_cast<int>(floorf(lesser(greater(-kFurthest, position * scale_), kFurthest)));
  }

  float radius_;
  float scale_;
  int tiles_;
  uint32_t* words_;
  int32_t* starts_;  // [batch + 1, side].
};

}  // namespace fatops::detail::points
