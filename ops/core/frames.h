// Batches of [C, H, W] frames, as the operators on optical flow take them.
#pragma once

#include "core/call.h"

namespace fatops::detail {

// Two coordinates fit one 32-bit word, and an index over all the pixels of a batch fits an int.
constexpr int64_t kMaxFrameSide = 1 << 15;
constexpr int64_t kMaxFramePixels = 1 << 30;

struct FrameShape {
  int batch;
  int height;
  int width;

  FATOPS_INLINE int area() const { return height * width; }
  FATOPS_INLINE int pixels() const { return batch * area(); }
};

// Checks that `view` is a floating-point [N, C, H, W] array within the limits.
FrameShape frame_shape(const char* name, const View& view, int64_t most_pixels = kMaxFramePixels);

// Each frame is contiguous. There may be gaps between them, as in the gradient of one part of a concatenation.
struct Frames {
  AnyFloats elements;
  int64_t batch_stride;

  FATOPS_INLINE explicit operator bool() const { return elements.data != nullptr; }

  template <typename T>
  FATOPS_INLINE T* of(int item) const {
    return static_cast<T*>(elements.data) + item * batch_stride;
  }

  template <typename Real>
  FATOPS_INLINE Real load(int item, int64_t index) const {
    return elements.load<Real>(item * batch_stride + index);
  }

  template <typename Real>
  FATOPS_INLINE void store(int item, int64_t index, Real value) const {
    elements.store(item * batch_stride + index, value);
  }
};

// As `Call::input` and `Call::output`, but gaps between frames and a lack of alignment cause no copy.
Frames input_frames(Call& call, const View& view, DType dtype);
Frames output_frames(Call& call, const View& view, DType dtype);

// Where a flow takes pixel (x, y). The other members are 0 unless it is `inside` the outermost pixel centres.
template <typename Real>
struct Landing {
  bool inside;
  int column;
  int row;
  Real right;  // How far beyond `column`.
  Real down;

  FATOPS_INLINE Landing(const FrameShape& shape, int x, int y, Real flow_x, Real flow_y) {
    const Real across = static_cast<Real>(x) + flow_x;
    const Real along = static_cast<Real>(y) + flow_y;
    inside = across >= 0 && across <= static_cast<Real>(shape.width - 1) && along >= 0 &&
             along <= static_cast<Real>(shape.height - 1);
    column = static_cast<int>(inside ? across : 0);
    row = static_cast<int>(inside ? along : 0);
    right = inside ? across - static_cast<Real>(column) : 0;
    down = inside ? along - static_cast<Real>(row) : 0;
  }
};

// The nearest index below `size`.
FATOPS_INLINE int clamp_index(int index, int size) { return lesser(greater(index, 0), size - 1); }

}  // namespace fatops::detail
