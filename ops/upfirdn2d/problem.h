// A checked upfirdn2d call. The gradient is the same problem with other numbers, so there is only one.
#pragma once

#include "core/call.h"

namespace fatops::detail::resample {

struct Axis {
  int up;
  int down;
  int pad;  // Before the first sample. The padding after the last is implied by `out`.
  int taps;
  int in;
  int out;
};

// The inputs that one output reads along an axis: `count` from `first`, which meets tap `tap`.
struct Reach {
  int first;
  int count;
  int tap;

  FATOPS_INLINE Reach(const Axis& axis, int output) {
    const int origin = output * axis.down - axis.pad;
    first = greater(-floor_div(-origin, axis.up), 0);
    count = lesser(floor_div(origin + axis.taps - 1, axis.up) + 1, axis.in) - first;
    tap = first * axis.up - origin;
  }
};

struct Planes {
  AnyFloats elements;
  int64_t batch_stride;
  int64_t channel_stride;
  int64_t row_stride;
  int64_t column_stride;

  FATOPS_INLINE int64_t offset(int64_t image, int64_t channel, int64_t row, int64_t column) const {
    return image * batch_stride + channel * channel_stride + row * row_stride + column * column_stride;
  }
};

struct Problem {
  int64_t batch;
  int64_t channels;
  Axis x;
  Axis y;
  DType dtype;  // Of the operands. Between two passes, elements are in its accumulator type.
  Planes input;
  Planes output;

  AnyFloats filter;  // Contiguous; absent for the single tap 1.
  bool separable;    // `filter` is 1-D and stands for its outer product.
  bool reversed;
  double gain;

  // Element `index` of the filter as it is applied, without the gain.
  template <typename Real>
  FATOPS_INLINE Real coefficient(int index) const {
    const int last = (separable ? x.taps : x.taps * y.taps) - 1;
    return filter ? filter.load<Real>(reversed ? last - index : index) : 1;
  }

  template <typename Real>
  FATOPS_INLINE Real tap(int row, int column) const {
    return separable ? coefficient<Real>(row) * coefficient<Real>(column) : coefficient<Real>(row * x.taps + column);
  }

  FATOPS_INLINE int64_t outputs() const { return batch * channels * y.out * x.out; }
};

// A problem as one pass, or as a pass along the rows and one along the columns.
struct Passes {
  int count;
  Problem of[2];
};

// Whether the filter is separable, and long enough to pay for a second trip through memory.
bool needs_two_passes(const Problem& problem);

// Reserves the workspace between two passes.
Passes plan_passes(const Problem& problem, Call& call);

template <Isa>
void resample_cpu(const Problem& problem, Call& call);
void resample_cuda(const Problem& problem, Call& call);

}  // namespace fatops::detail::resample
