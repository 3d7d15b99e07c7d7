// What lets furthest point sampling on the CPU pass over most of a cloud.
//
// The points are sorted along a Morton curve and cut into buckets of equal size. A pick can change a bucket only if it
// is nearer to the bucket's bounds than the bucket's furthest point is to the earlier picks. After k picks, that leaves
// about 1 / k of the cloud to visit. The order decides only the speed, never the result.
#pragma once

#include "points/problem.h"

namespace fatops::detail::points {

struct Extent {
  Point low;
  Point high;

  static FATOPS_INLINE Extent empty() { return {{FLT_MAX, FLT_MAX, FLT_MAX}, {-FLT_MAX, -FLT_MAX, -FLT_MAX}}; }

  FATOPS_INLINE void add(const Point& point) {
    if (!point.is_finite()) return;
    low = {lesser(low.x, point.x), lesser(low.y, point.y), lesser(low.z, point.z)};
    high = {greater(high.x, point.x), greater(high.y, point.y), greater(high.z, point.z)};
  }

  // At most the `squared_distance` of any point inside.
  FATOPS_INLINE float squared_distance_to(const Point& point) const {
    return squared_length(gap(low.x, high.x, point.x), gap(low.y, high.y, point.y), gap(low.z, high.z, point.z));
  }

 private:
  static FATOPS_INLINE float gap(float from, float to, float at) { return greater(greater(from - at, at - to), 0.0F); }
};

// The curve fills a cube round a sample of the cloud. That needs no pass over the rest, and a stray point far away is
// unlikely to set its scale.
class MortonCurve {
 public:
  static constexpr int kSamples = 256;
  static constexpr int kAxisBits = 9;
  static constexpr int kBits = 3 * kAxisBits;

  static FATOPS_INLINE int64_t sample_index(int sample, int count) { return int64_t{sample} * count / kSamples; }

  FATOPS_INLINE explicit MortonCurve(const Extent& sampled) {
    const Point &low = sampled.low, &high = sampled.high;
    const float side = greater(greater(high.x - low.x, high.y - low.y), high.z - low.z), border = side / 4;
    corner_ = {low.x - border, low.y - border, low.z - border};
    scale_ = (1 << kAxisBits) / (side + 2 * border);
  }

  FATOPS_INLINE uint32_t key(const Point& point) const {
    return spread(point.x - corner_.x) | spread(point.y - corner_.y) << 1 | spread(point.z - corner_.z) << 2;
  }

 private:
  // The bits of the cell along one axis, three apart. NaN is in cell 0.
  FATOPS_INLINE uint32_t spread(float offset) const {
    auto bits = static_cast<uint32_t>(lesser<float>(greater(0.0F, offset * scale_), (1 << kAxisBits) - 1));
    bits = (bits | bits << 16) & 0x030000ffU;
    bits = (bits | bits << 8) & 0x0300f00fU;
    bits = (bits | bits << 4) & 0x030c30c3U;
    return (bits | bits << 2) & 0x09249249U;
  }

  Point corner_{};
  float scale_ = 0;
};

}  // namespace fatops::detail::points
