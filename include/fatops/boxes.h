// Rotated boxes: their overlaps, non-maximum suppression, and the points inside them.
//
// The number of columns gives a box's form:
//
//     5   (x, y, w, h, angle)             with corners (x + u cos - v sin, y + u sin + v cos), u = +-w/2, v = +-h/2
//     7   (x, y, z, dx, dy, dz, angle)    whose rectangle is (x, y, dx, dy, angle); z is the centre
//     4   (left, top, right, bottom)      for `nms` only
//
// Angles are in radians. Operands of any floating-point dtype are converted to fp32, in which the CPU and the GPU round
// alike and so give the same bits. Nothing here has a gradient, and nothing waits for the GPU.
#pragma once

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops {

/// With I the area that two rectangles share, and A and B their own.
enum class OverlapMeasure : int32_t {
  iou,   ///< I / max(A + B - I, 1e-8).
  iof,   ///< I / A.
  area,  ///< I.
};

/// What `box_overlap` measures, and between which boxes.
struct BoxOverlapParams {
  OverlapMeasure measure = OverlapMeasure::iou;
  bool paired = false;  ///< Each row of `a` meets only the same row of `b`.
};

/// Writes `output` [N, M], or [N] if paired, for the rectangles of `a` [N, 5 or 7] and `b` [M, 5 or 7]. A rectangle
/// with a side that is not above 0, or a value that is not finite, overlaps nothing.
FATOPS_API Status box_overlap(const View& a, const View& b, const BoxOverlapParams& params, const View& output,
                              const Context& context);

/// When `nms` takes one box to suppress another.
struct NmsParams {
  float threshold = 0.5F;     ///< At least 0.
  bool ignore_angle = false;  ///< Takes every angle as 0.
};

/// The most boxes that `nms` takes.
constexpr int64_t kMaxNmsBoxes = 1 << 20;

/// Goes down `boxes` [N, 4, 5 or 7] by `scores` [N], and keeps each unless its IoU with a kept one is above the
/// threshold. NaN is the highest score, and of equal scores the lowest index comes first. With `scores` absent, the
/// boxes are in order already.
///
/// Writes int64 `keep` [N], the kept indices, best first and followed by -1, and int64 `count` [1], their number.
FATOPS_API Status nms(const View& boxes, const View& scores, const NmsParams& params, const View& keep,
                      const View& count, const Context& context);

/// With (u, v, w) a point's place in a box's frame, it is inside if
/// |u| < dx / 2 + margin, |v| < dy / 2 + margin and |w| <= dz / 2.
struct PointsInBoxesParams {
  float margin = 0;
  bool z_is_bottom = false;  ///< Of a box, in place of its centre.
};

/// Writes int32 `output` [B, N]: the first of `boxes` [B, T, 7] that holds each of `points` [B, N, 3], or -1.
FATOPS_API Status points_in_boxes(const View& points, const View& boxes, const PointsInBoxesParams& params,
                                  const View& output, const Context& context);

/// Writes int32 `output` [B, T, N]: 1 where a box holds a point, and otherwise 0.
FATOPS_API Status points_in_boxes_mask(const View& points, const View& boxes, const PointsInBoxesParams& params,
                                       const View& output, const Context& context);

}  // namespace fatops
