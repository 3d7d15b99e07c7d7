// A checked filter interpolation, and where a pixel's taps lie.
#pragma once

#include "core/frames.h"

namespace fatops::detail::interpolation {

// DAIN's filters, which have kernels of their own.
constexpr int kFastSize = 4;

struct Problem {
  FrameShape shape;
  int channels;
  int size;     // The filter's side.
  DType dtype;  // Of every array but the flow and its gradient, which are in this one's accumulator type.
  Frames image;
  Frames flow;
  Frames filter;
  Frames output;
  Frames grad_output;
  Frames grad_image;
  Frames grad_flow;
  Frames grad_filter;
};

// The taps of one output pixel. Tap (j, i) reads row `top + j` and column `left + i`, clamped to the frame.
template <typename Real>
struct Footprint {
  bool valid;  // Otherwise the pixel is a copy.
  int left;
  int top;
  int half;
  Real right;
  Real down;

  FATOPS_INLINE Footprint(const Problem& problem, int size, int item, int x, int y) : half(size / 2) {
    const FrameShape& shape = problem.shape;
    const Real* flow = problem.flow.of<Real>(item) + (y * shape.width + x);
    const Real flow_x = flow[0];
    const Real flow_y = flow[shape.area()];
    const Landing<Real> landing(shape, x, y, flow_x, flow_y);
    valid = landing.inside && 2 * greater(flow_x, -flow_x) < static_cast<Real>(shape.width) &&
            2 * greater(flow_y, -flow_y) < static_cast<Real>(shape.height);
    left = landing.column + 1 - half;
    top = landing.row + 1 - half;
    right = landing.right;
    down = landing.down;
  }

  FATOPS_INLINE Real column_share(int i) const { return i < half ? 1 - right : right; }
  FATOPS_INLINE Real row_share(int j) const { return j < half ? 1 - down : down; }
  FATOPS_INLINE Real share(int j, int i) const { return row_share(j) * column_share(i); }

  // The derivatives of `share` by the flow.
  FATOPS_INLINE Real slope_x(int j, int i) const { return i < half ? -row_share(j) : row_share(j); }
  FATOPS_INLINE Real slope_y(int j, int i) const { return j < half ? -column_share(i) : column_share(i); }

  FATOPS_INLINE int pixel(const FrameShape& shape, int j, int i) const {
    return clamp_index(top + j, shape.height) * shape.width + clamp_index(left + i, shape.width);
  }
};

// Turns the taps' products with `grad_output`, summed over the channels, into one pixel's other two gradients.
template <typename T>
class TapGradients {
 public:
  using Real = Accumulator<T>;

  FATOPS_INLINE TapGradients(const Problem& problem, int item, int pixel)
      : area_(problem.shape.area()),
        size_(problem.size),
        filter_(problem.filter.of<T>(item) + pixel),
        grad_filter_(problem.grad_filter ? problem.grad_filter.of<T>(item) + pixel : nullptr),
        grad_flow_(problem.grad_flow ? problem.grad_flow.of<Real>(item) + pixel : nullptr) {}

  FATOPS_INLINE Real coefficient(int j, int i) const { return widen(filter_[(j * size_ + i) * area_]); }

  FATOPS_INLINE void add(const Footprint<Real>& footprint, int j, int i, Real coefficient, Real product) {
    if (grad_filter_ != nullptr) {
      grad_filter_[(j * size_ + i) * area_] = narrow<T>(footprint.valid ? footprint.share(j, i) * product : 0);
    }
    grad_x_ += footprint.valid ? footprint.slope_x(j, i) * coefficient * product : 0;
    grad_y_ += footprint.valid ? footprint.slope_y(j, i) * coefficient * product : 0;
  }

  FATOPS_INLINE void finish() const {
    if (grad_flow_ == nullptr) return;
    grad_flow_[0] = grad_x_;
    grad_flow_[area_] = grad_y_;
  }

 private:
  int64_t area_;
  int size_;
  const T* filter_;
  T* grad_filter_;
  Real* grad_flow_;
  Real grad_x_ = 0;
  Real grad_y_ = 0;
};

template <Isa>
void forward_cpu(const Problem& problem, Call& call);
template <Isa>
void backward_cpu(const Problem& problem, Call& call);
void forward_cuda(const Problem& problem, Call& call);
void backward_cuda(const Problem& problem, Call& call);

}  // namespace fatops::detail::interpolation
