// The checked problems of the box operators, and what both devices do for one element of each.
#pragma once

#include "boxes/geometry.h"
#include "core/call.h"
#include "fatops/boxes.h"

namespace fatops::detail::boxes {

struct Overlaps {
  BoxRows a;
  BoxRows b;
  int64_t count;    // Of results.
  int64_t columns;  // The rows of `b` that each of `a` meets: 1 if paired.
  BoxOverlapParams params;
  AnyFloats output;

  FATOPS_INLINE float between(int64_t row, int64_t column) const {
    // Most pairs are further apart than any turn could bring their corners, and need no sine.
    const float reach = (a.width(row) + a.height(row)) + (b.width(column) + b.height(column));
    const float dx = a.row(row)[0] - b.row(column)[0], dy = a.row(row)[1] - b.row(column)[1];
    if (4 * dot(dx, dx, dy, dy) > unfused_product(reach, reach)) return 0;
    const Rectangle first = a.rectangle(row), second = b.rectangle(column);
    const float shared = first.is_proper() && second.is_proper() ? shared_area(first, second) : 0;
    if (shared == 0 || params.measure == OverlapMeasure::area) return shared;
    return params.measure == OverlapMeasure::iof ? shared / first.area() : iou(shared, first.area(), second.area());
  }

  FATOPS_INLINE void write(int64_t row, int64_t column) const {
    output.store(row * columns + column, between(row, params.paired ? row : column));
  }
};

struct Suppression {
  BoxRows boxes;
  const float* scores;  // Null if the boxes are in order.
  int count;
  float threshold;
  bool is_rotated;
  int64_t* keep;
  int64_t* kept_count;

  // In the workspace, from the best box to the worst.
  int32_t* indices;
  Bounds* bounds;
  Rectangle* rectangles;  // If they are rotated.

  // The better box has the lower key.
  FATOPS_INLINE uint64_t key(int index) const {
    const float score = scores[index] + 0.0F;  // Not -0.
    const auto bits = bit_cast<uint32_t>(score);
    const uint32_t descending = score != score ? 0 : bits >> 31 != 0 ? bits : bits ^ 0x7fffffffU;
    return uint64_t{descending} << 32 | static_cast<uint32_t>(index);
  }

  FATOPS_INLINE void place(int index, int rank) const {
    indices[rank] = index;
    if (boxes.columns == 4) {
      const float* row = boxes.row(index);
      const Bounds given{row[0], row[1], row[2], row[3]};
      bounds[rank] = given.is_proper() ? given : Bounds::none();
      return;
    }
    const Rectangle rectangle = boxes.rectangle(index, !is_rotated);
    bounds[rank] = rectangle.is_proper() ? rectangle.bounds() : Bounds::none();
    if (is_rotated) rectangles[rank] = rectangle;
  }

  // For two ranks whose bounds meet.
  FATOPS_INLINE bool suppresses(int better, int worse) const {
    if (is_rotated) {
      const Rectangle a = rectangles[better], b = rectangles[worse];
      return iou(shared_area(a, b), a.area(), b.area()) > threshold;
    }
    const Bounds a = bounds[better], b = bounds[worse];
    return iou(a.shared_area(b), a.area(), b.area()) > threshold;
  }
};

struct Containment {
  const float* points;
  BoxRows boxes;
  int64_t batch;
  int64_t point_count;  // These two are of one item.
  int box_count;
  PointsInBoxesParams params;
  bool is_mask;
  int32_t* output;

  FATOPS_INLINE Cuboid cuboid(int64_t item, int box) const {
    const int64_t index = item * box_count + box;
    Rectangle base = boxes.rectangle(index);
    base.half_width += params.margin;
    base.half_height += params.margin;
    const float z = boxes.row(index)[2], half_depth = boxes.row(index)[5] / 2;
    return {base, params.z_is_bottom ? z + half_depth : z, half_depth};
  }

  FATOPS_INLINE int32_t* mask_row(int64_t item, int box) const {
    return output + (item * box_count + box) * point_count;
  }
};

// Places every box at its rank, on the host. `keys` has room for one of each.
void rank_on_host(const Suppression& problem, uint64_t* keys);

template <Isa>
void overlap_cpu(const Overlaps& problem, Call& call);
template <Isa>
void suppress_cpu(const Suppression& problem, Call& call);
template <Isa>
void contain_cpu(const Containment& problem, Call& call);
void overlap_cuda(const Overlaps& problem, Call& call);
void suppress_cuda(const Suppression& problem, Call& call);
void contain_cuda(const Containment& problem, Call& call);

}  // namespace fatops::detail::boxes
