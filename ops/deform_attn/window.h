// What makes a problem DCNv3 or DCNv4: its queries are output pixels, and its locations are offsets from a window's
// taps.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::deform_attn {

struct WindowAxis {
  int outputs;
  int kernel_size;
  int stride;
  int dilation;
  int radius;
  int first_centre;

  // In pixels. Whole numbers stay whole, so that a new layer's samples all take the slope of the same side.
  template <typename Real>
  FATOPS_INLINE Real position(int output, int tap, Real offset, Real scale) const {
    return static_cast<Real>(output * stride + first_centre) +
           unfused_product(scale, static_cast<Real>(tap * dilation - radius) + offset);
  }
};

// Where an array has each head's samples. A query's pitch may end in padding.
struct SampleStrides {
  int query;
  int head;

  FATOPS_INLINE int64_t first(int64_t query_index, int head_index) const {
    return query_index * query + int64_t{head_index} * head;
  }
};

struct Window {
  WindowAxis rows;
  WindowAxis columns;
  int first_moved_point;  // From the removed centre on, a point is the next tap.
  int padding;            // The elements after the last head's weights.
  SampleStrides offsets;
  SampleStrides weights;
  double scale;

  FATOPS_INLINE explicit operator bool() const { return rows.kernel_size != 0; }
  FATOPS_INLINE int tap_of(int point) const { return point + (point >= first_moved_point ? 1 : 0); }
};

// The largest kernel size, and the largest stride, padding and dilation. Positions then fit 31 bits.
constexpr int kMaxKernelSize = 1 << 12;
constexpr int kMaxWindowStep = 1 << 16;

}  // namespace fatops::detail::deform_attn
