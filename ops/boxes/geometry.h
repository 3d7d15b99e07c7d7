// The geometry of boxes, for both devices. No product is fused into a sum, so both round alike.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/numeric.h"

namespace fatops::detail::boxes {

FATOPS_INLINE float dot(float a, float b, float c, float d) { return unfused_product(a, b) + unfused_product(c, d); }
FATOPS_INLINE float clamped(float value, float limit) { return lesser(greater(value, -limit), limit); }
FATOPS_INLINE bool is_finite(float value) { return fabsf(value) <= FLT_MAX; }

FATOPS_INLINE float iou(float shared, float area, float other_area) {
  return shared / greater(area + other_area - shared, 1e-8F);
}

// An upright box, which is also the cheap test before the exact overlap of rotated ones.
struct alignas(16) Bounds {
  float left;
  float top;
  float right;
  float bottom;

  // These meet no others.
  static FATOPS_INLINE Bounds none() { return {INFINITY, INFINITY, -INFINITY, -INFINITY}; }

  FATOPS_INLINE float area() const { return unfused_product(right - left, bottom - top); }
  FATOPS_INLINE bool is_proper() const { return left < right && top < bottom && is_finite(area()); }

  FATOPS_INLINE bool meets(const Bounds& other) const {
    return left <= other.right && other.left <= right && top <= other.bottom && other.top <= bottom;
  }

  // For bounds that meet.
  FATOPS_INLINE float shared_area(const Bounds& other) const {
    return unfused_product(lesser(right, other.right) - greater(left, other.left),
                           lesser(bottom, other.bottom) - greater(top, other.top));
  }
};

struct Rectangle {
  float x;
  float y;
  float half_width;
  float half_height;
  float cos;
  float sin;

  FATOPS_INLINE float area() const { return unfused_product(2 * half_width, 2 * half_height); }

  FATOPS_INLINE bool is_proper() const {
    return half_width > 0 && half_height > 0 && is_finite(area()) && is_finite(x) && is_finite(y) && is_finite(sin);
  }

  FATOPS_INLINE Bounds bounds() const {
    const float across = dot(half_width, cos, half_height, fabsf(sin));
    const float down = dot(half_width, fabsf(sin), half_height, cos);
    return {x - across, y - down, x + across, y + down};
  }

  // An offset along the rectangle's own two axes.
  FATOPS_INLINE float along(float dx, float dy) const { return dot(dx, cos, dy, sin); }
  FATOPS_INLINE float across(float dx, float dy) const { return dot(dy, cos, -dx, sin); }
};

// A quarter turn only exchanges the sides, so the angle is brought within 45 degrees. There the Taylor series reach
// fp32's precision in five terms, and unlike the two devices' own libraries they agree in every bit.
FATOPS_INLINE Rectangle rectangle_of(float x, float y, float width, float height, float angle) {
  const double quarters = unfused_product<double>(angle, M_2_PI), whole = rint(quarters);
  const auto rest = static_cast<float>((quarters - whole) * M_PI_2);
  const float square = unfused_product(rest, rest);
  const auto step = [square](float sum, float term) { return unfused_product(sum, square) + term; };
  const float odd = step(step(step(step(1.0F / 362880, -1.0F / 5040), 1.0F / 120), -1.0F / 6), 1);
  const float even = step(step(step(step(step(-1.0F / 3628800, 1.0F / 40320), -1.0F / 720), 1.0F / 24), -0.5F), 1);
  const bool is_upended = rint(whole / 2) != whole / 2;
  return {x, y, (is_upended ? height : width) / 2, (is_upended ? width : height) / 2, even, unfused_product(odd, rest)};
}

// The integral of clamped(x) d clamped(y) along the edge from (x, y) to the height `next_y`. `slope` is its dx / dy.
FATOPS_INLINE float clamped_integral(float x, float y, float next_y, float slope, float limit_x, float limit_y) {
  const float from_y = clamped(y, limit_y), to_y = clamped(next_y, limit_y);
  if (from_y == to_y) return 0;
  const float from_x = x + unfused_product(from_y - y, slope), to_x = x + unfused_product(to_y - y, slope);
  const float low = lesser(from_x, to_x), high = greater(from_x, to_x);
  const float first = clamped(low, limit_x), last = clamped(high, limit_x);
  // The edge spends `first - low` at `first`, and `high - last` at `last`.
  const float lean = first == last ? 0 : ((high - last) - (first - low)) / (high - low);
  return unfused_product(to_y - from_y, first + last + unfused_product(last - first, lean)) / 2;
}

// The area that two proper rectangles share.
//
// Clamping the larger one's outline into the smaller one gives a closed curve round just their intersection, and
// Green's theorem gives its area edge by edge. That needs no list of vertices and no sort. It is also continuous in the
// corners, so sides that coincide or nearly do are no special case.
FATOPS_INLINE float shared_area(const Rectangle& a, const Rectangle& b) {
  const bool a_is_smaller = a.area() <= b.area();
  const Rectangle frame = a_is_smaller ? a : b, other = a_is_smaller ? b : a;
  const float dx = other.x - frame.x, dy = other.y - frame.y;
  const float x = frame.along(dx, dy), y = frame.across(dx, dy);
  const float sin = frame.across(other.cos, other.sin), cos = sin == 0 ? 1 : frame.along(other.cos, other.sin);
  const float width = frame.half_width, height = frame.half_height;
  // The other's half sides, as vectors.
  const float ux = unfused_product(other.half_width, cos), uy = unfused_product(other.half_width, sin);
  const float vx = unfused_product(other.half_height, -sin), vy = unfused_product(other.half_height, cos);

  // The sum below would leave a rounding error in place of 0, so the four separating axes are tried first.
  if (fabsf(x) >= width + (fabsf(ux) + fabsf(vx)) || fabsf(y) >= height + (fabsf(uy) + fabsf(vy)) ||
      fabsf(other.along(dx, dy)) >= other.half_width + dot(width, fabsf(cos), height, fabsf(sin)) ||
      fabsf(other.across(dx, dy)) >= other.half_height + dot(width, fabsf(sin), height, fabsf(cos))) {
    return 0;
  }

  const float xs[] = {x + ux - vx, x + ux + vx, x - ux + vx, x - ux - vx};
  const float ys[] = {y + uy - vy, y + uy + vy, y - uy + vy, y - uy - vy};
  const float slopes[] = {-sin / cos, cos / sin};
  const auto edge = [&](int from) {
    return clamped_integral(xs[from], ys[from], ys[(from + 1) % 4], slopes[from % 2], width, height);
  };
  const float area = (edge(0) + edge(2)) + (edge(1) + edge(3));
  return area > 0 ? lesser(area, frame.area()) : 0;
}

// fp32 rows in one of the forms of fatops/boxes.h.
struct BoxRows {
  const float* data;
  int columns;

  FATOPS_INLINE const float* row(int64_t index) const { return data + index * columns; }

  // These are for 5 or 7 columns.
  FATOPS_INLINE float width(int64_t index) const { return row(index)[columns / 2]; }
  FATOPS_INLINE float height(int64_t index) const { return row(index)[columns / 2 + 1]; }
  FATOPS_INLINE Rectangle rectangle(int64_t index, bool ignores_angle = false) const {
    const float* values = row(index);
    return rectangle_of(values[0], values[1], width(index), height(index), ignores_angle ? 0 : values[columns - 1]);
  }
};

// A box of 7 columns, with its margin.
struct alignas(16) Cuboid {
  Rectangle base;
  float z;
  float half_depth;

  FATOPS_INLINE bool holds(float point_x, float point_y, float point_z) const {
    const float dx = point_x - base.x, dy = point_y - base.y;
    const bool is_level = fabsf(point_z - z) <= half_depth;
    const bool is_along = fabsf(base.along(dx, dy)) < base.half_width;
    const bool is_across = fabsf(base.across(dx, dy)) < base.half_height;
    return is_level & is_along & is_across;  // With no branch, so that a loop over points becomes vectors.
  }
};

}  // namespace fatops::detail::boxes
