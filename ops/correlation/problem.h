// A checked correlation.
//
// The kernels compute the volume: the products for every displacement at every pixel of the operands. With the
// parameters that networks use, that is the output. Otherwise the output is pooled from a volume in the workspace.
#pragma once

#include "core/frames.h"

namespace fatops::detail::cost_volume {

struct Problem {
  FrameShape shape;
  int channels;
  int radius;  // In displacements.
  int step;    // In pixels, between displacements.
  double scale;
  DType dtype;  // Of every array.
  Frames a;
  Frames b;
  Frames volume;  // In the backward pass, its gradient.
  Frames grad_a;
  Frames grad_b;

  FATOPS_INLINE int side() const { return 2 * radius + 1; }
  FATOPS_INLINE int planes() const { return side() * side(); }
  FATOPS_INLINE int shift(int displacement) const { return (displacement - radius) * step; }
};

// Output pixel (y, x) is the sum of the volume's `size` x `size` pixels from (y, x) * `stride` + `first`.
struct Pooling {
  Frames output;  // Or its gradient. Absent if the volume is the output.
  int height;
  int width;
  int size;
  int stride;
  int first;

  // Writes element `index` of an item of the output.
  template <typename Real>
  FATOPS_INLINE void pool(const Problem& problem, int item, int64_t index) const {
    const FrameShape& shape = problem.shape;
    const Real* plane = problem.volume.of<Real>(item) + index / width / height * shape.area();
    const int top = static_cast<int>(index / width % height) * stride + first;
    const int left = static_cast<int>(index % width) * stride + first;
    Real sum = 0;
    FATOPS_KEEP_LOOP
    for (int y = greater(top, 0); y < lesser(top + size, shape.height); ++y) {
      FATOPS_KEEP_LOOP
      for (int x = greater(left, 0); x < lesser(left + size, shape.width); ++x) sum += plane[y * shape.width + x];
    }
    output.of<Real>(item)[index] = sum;
  }

  // The adjoint: writes element `index` of an item of the volume's gradient.
  template <typename Real>
  FATOPS_INLINE void spread(const Problem& problem, int item, int64_t index) const {
    const FrameShape& shape = problem.shape;
    const Real* plane = output.of<Real>(item) + index / shape.area() * height * width;
    const auto pixel = static_cast<int>(index % shape.area());
    const int row = pixel / shape.width - first;
    const int column = pixel % shape.width - first;
    Real sum = 0;
    FATOPS_KEEP_LOOP
    for (int y = greater(floor_div(row - size, stride) + 1, 0); y < height && y * stride <= row; ++y) {
      FATOPS_KEEP_LOOP
      for (int x = greater(floor_div(column - size, stride) + 1, 0); x < width && x * stride <= column; ++x) {
        sum += plane[int64_t{y} * width + x];
      }
    }
    problem.volume.of<Real>(item)[index] = sum;
  }

  // Whether any of the `outputs` along an axis sums the volume at `position`.
  FATOPS_INLINE bool reads(int position, int outputs) const {
    if (!output) return true;
    const int offset = position - first;
    return offset >= 0 && offset - lesser(offset / stride, outputs - 1) * stride < size;
  }

  // Whether some pixels of the volume reach no output.
  FATOPS_INLINE bool has_gaps(const FrameShape& shape) const {
    return output && (first > 0 || stride > size || !reads(shape.height - 1, height) || !reads(shape.width - 1, width));
  }

  // The elements of an item that `pool` or `spread` writes.
  FATOPS_INLINE int64_t elements(const Problem& problem, bool adjoint) const {
    return problem.planes() * (adjoint ? problem.shape.area() : int64_t{height} * width);
  }
};

// One element of the gradient of `a`, or if `mirrored` of `b`, from the terms of the formula and no others.
//
// The fast kernels multiply by 0 in place of leaving a term out, which gives NaN where the other factor is not finite.
// They compute such results again with this.
template <typename Real>
FATOPS_INLINE Real gradient_at(const Problem& problem, const Pooling& pooling, bool mirrored, int item, int64_t channel,
                               int y, int x) {
  const FrameShape& shape = problem.shape;
  const int64_t area = shape.area();
  const int direction = mirrored ? -1 : 1;
  Real sum = 0;
  FATOPS_KEEP_LOOP
  for (int v = 0; v < problem.side(); ++v) {
    const int other_y = y + direction * problem.shift(v), volume_y = mirrored ? other_y : y;
    const bool has_row = other_y >= 0 && other_y < shape.height;
    if ((mirrored && !has_row) || !pooling.reads(volume_y, pooling.height)) continue;
    FATOPS_KEEP_LOOP
    for (int u = 0; u < problem.side(); ++u) {
      const int other_x = x + direction * problem.shift(u), volume_x = mirrored ? other_x : x;
      const bool inside = has_row && other_x >= 0 && other_x < shape.width;
      if ((mirrored && !inside) || !pooling.reads(volume_x, pooling.width)) continue;
      const int64_t at = channel * area + int64_t{other_y} * shape.width + other_x;
      // The zeros round `b` are factors of the formula.
      const Real other = mirrored ? problem.a.load<Real>(item, at) : inside ? problem.b.load<Real>(item, at) : 0;
      sum +=
          problem.volume.load<Real>(item, (v * problem.side() + u) * area + volume_y * shape.width + volume_x) * other;
    }
  }
  return sum * static_cast<Real>(problem.scale);
}

template <Isa>
void forward_cpu(const Problem& problem, const Pooling& pooling, Call& call);
template <Isa>
void backward_cpu(const Problem& problem, const Pooling& pooling, Call& call);
void forward_cuda(const Problem& problem, const Pooling& pooling, Call& call);
void backward_cuda(const Problem& problem, const Pooling& pooling, Call& call);

}  // namespace fatops::detail::cost_volume
