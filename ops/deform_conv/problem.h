// A checked deformable convolution, and the sampling rule that both devices share.
//
// As a GEMM, M counts the output pixels of the whole batch, N the output channels, and K the taps of every channel.
// An output pixel's samples, which make one row of that GEMM's A, are its column.
#pragma once

#include "core/call.h"
#include "fatops/deform_conv.h"

namespace fatops::detail::deformable {

// An [N, C, H, W] array whose last two axes count as one. A weight's items are its output channels, and its pixels its
// taps.
struct Planes {
  AnyFloats elements;
  int64_t item_stride = 0;
  int64_t channel_stride = 0;
  int64_t pixel_stride = 0;

  FATOPS_INLINE explicit operator bool() const { return elements.data != nullptr; }

  FATOPS_INLINE int64_t at(int item, int channel, int pixel) const {
    return item * item_stride + channel * channel_stride + pixel * pixel_stride;
  }
};

struct Shape {
  int batch;
  int channels;
  int height;
  int width;
  int out_channels;
  int out_height;
  int out_width;
  int kernel_width;
  int taps;
  int groups;
  int offset_groups;
  int segment;  // So many channels in a row lie in one group and in one offset group.
  DeformConvParams params;

  FATOPS_INLINE int area() const { return height * width; }
  FATOPS_INLINE int pixels() const { return batch * area(); }
  FATOPS_INLINE int out_area() const { return out_height * out_width; }
  FATOPS_INLINE int out_pixels() const { return batch * out_area(); }
  FATOPS_INLINE int group_channels() const { return channels / groups; }
  FATOPS_INLINE int group_outputs() const { return out_channels / groups; }

  // Where a tap lies before its offset is added.
  FATOPS_INLINE int tap_position(int axis, int output, int tap) const {
    return output * params.stride[axis] - params.padding[axis] + tap * params.dilation[axis];
  }
};

// Corners are numbered in reading order: upper left, upper right, lower left, lower right.
constexpr int kCorners = 4;

template <typename Real>
struct Sample {
  int corners = 0;  // A bit for each that lies in the image. With none, the other members are 0 too.
  int top = 0;      // From -1.
  int left = 0;
  Real down = 0;  // How far beyond `top`.
  Real right = 0;
  Real mask = 0;

  Sample() = default;

  // The offsets are split before the tap's position is added, so the fractions are as exact in any part of an image.
  FATOPS_INLINE Sample(const Shape& shape, int row, int column, Real offset_y, Real offset_x, Real modulation) {
    constexpr Real kFar = 1 << 28;
    if (!(offset_y > -kFar && offset_y < kFar && offset_x > -kFar && offset_x < kFar)) return;
    const int whole_y = rounded_down(offset_y), whole_x = rounded_down(offset_x);
    const int y = row + whole_y, x = column + whole_x;
    const Real part_y = offset_y - static_cast<Real>(whole_y), part_x = offset_x - static_cast<Real>(whole_x);
    if (y < (part_y > 0 ? -1 : 0) || y >= shape.height || x < (part_x > 0 ? -1 : 0) || x >= shape.width) return;
    const int in_row = (x >= 0 ? 1 : 0) | (x + 1 < shape.width ? 2 : 0);
    corners = (y >= 0 ? in_row : 0) | (y + 1 < shape.height ? in_row << 2 : 0);
    top = y;
    left = x;
    down = part_y;
    right = part_x;
    mask = modulation;
  }

  FATOPS_INLINE bool has(int corner) const { return (corners >> corner & 1) != 0; }

  // Among the pixels of the whole batch.
  FATOPS_INLINE int pixel(const Shape& shape, int item, int corner = 0) const {
    return (item * shape.height + top + corner / 2) * shape.width + left + corner % 2;
  }

  FATOPS_INLINE Real weight(int corner) const {
    return (corner / 2 != 0 ? down : 1 - down) * mask * (corner % 2 != 0 ? right : 1 - right);
  }

 private:
  static FATOPS_INLINE int rounded_down(Real value) {
    const auto whole = static_cast<int>(value);
    return whole - (static_cast<Real>(whole) > value ? 1 : 0);
  }
};

// Which sample: `slot` is offset group * taps + tap, and `pixel` counts within the item's output.
struct SampleIndex {
  int item;
  int slot;
  int pixel;
};

struct Operands {
  Planes input;
  Planes offset;
  Planes weight;
  Planes bias;  // Its items are the output channels.
  Planes mask;
};

struct Problem {
  Shape shape;
  DType dtype;  // Of the input, the output and their gradients.
  Operands given;
  Planes output;  // In the backward pass, its gradient.
  Operands grad;

  FATOPS_INLINE bool wants_sample_gradients() const { return grad.offset || grad.mask; }

  // `row` and `column` are the tap's position.
  template <typename Real>
  FATOPS_INLINE Sample<Real> sample(const SampleIndex& index, int row, int column) const {
    const Planes &offset = given.offset, &mask = given.mask;
    const int64_t at = offset.at(index.item, 2 * index.slot, index.pixel);
    return {shape,
            row,
            column,
            offset.elements.load<Real>(at),
            offset.elements.load<Real>(at + offset.channel_stride),
            mask ? mask.elements.load<Real>(mask.at(index.item, index.slot, index.pixel)) : 1};
  }

  // `dots` are the sums over the channels of each corner times the sample's gradient.
  template <typename Real>
  FATOPS_INLINE void store_gradients(const SampleIndex& index, const Sample<Real>& sample,
                                     const Real (&dots)[kCorners]) const {
    const Real upper = (1 - sample.right) * dots[0] + sample.right * dots[1];
    const Real lower = (1 - sample.right) * dots[2] + sample.right * dots[3];
    const Real across = (1 - sample.down) * (dots[1] - dots[0]) + sample.down * (dots[3] - dots[2]);
    const bool inside = sample.corners != 0;
    if (grad.offset) {
      const int64_t at = grad.offset.at(index.item, 2 * index.slot, index.pixel);
      grad.offset.elements.store<Real>(at, inside ? sample.mask * (lower - upper) : 0);
      grad.offset.elements.store<Real>(at + grad.offset.channel_stride, inside ? sample.mask * across : 0);
    }
    if (grad.mask) {
      grad.mask.elements.store<Real>(grad.mask.at(index.item, index.slot, index.pixel),
                                     inside ? (1 - sample.down) * upper + sample.down * lower : 0);
    }
  }
};

// The CPU kernels take a weight of the problem's dtype.
template <Isa>
void forward_cpu(const Problem& problem, Call& call);
template <Isa>
void backward_cpu(const Problem& problem, Call& call);
void forward_cuda(const Problem& problem, Call& call);
void backward_cuda(const Problem& problem, Call& call);

}  // namespace fatops::detail::deformable
