// Multi-scale deformable attention.
//
// N batch items, S pixels over all L levels, M heads of D channels, Q queries, T points per head over all levels.
//
//     out[n, q, m, :] = sum over t of weights[n, q, m, t] * bilinear(level of t in value[n, :, m, :], location t)
//
// Pixels off the map count as 0. A sample whose location is not finite, or a pixel or more off the map, adds nothing
// and has zero gradients. Coordinates and sums are fp32, or fp64 for fp64 values, and are rounded once on store.
#pragma once

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops {

/// The most levels that one call can sample.
constexpr int32_t kMaxLevels = 32;

/// The operands. Each floating-point one is read in its own dtype.
struct DeformAttnInputs {
  View value;  ///< [N, S, M, D].
  /// [L, 2] int32 or int64, (height, width), on the host or on `value`'s device. Every level must lie inside `value`,
  /// and without `level_starts` they must cover it. A host table that breaks this is an error. A device table is not
  /// read back, so there the output and every gradient are NaN throughout.
  View spatial_shapes;
  View level_starts;  ///< [L], each level's first pixel; if absent, the running sum of height * width.
  /// [N, Q, M, L, P, 2], or [N, Q, M, T, 2] with `points_per_level`: (horizontal, vertical), 0 and 1 at the map's
  /// edges.
  View locations;
  View weights;           ///< `locations`' shape without its last axis.
  View points_per_level;  ///< Ragged form: [L] on the host, summing to T.
  /// Fused form: [N, Q, L or 1, 2 or 4]. `weights` then holds logits, whose softmax over T is taken, and `locations`
  /// holds offsets o: a point is at `reference + o / (width, height)`, a box (c, size) at
  /// `c + o * size * box_scale / points of the level`.
  View reference_points;
  double box_scale = 0.5;
  /// Takes the one pixel at `clamp(trunc(location * size + 0.5), 0, size - 1)`. Location gradients are then 0.
  bool discrete = false;
  /// Whether the levels' pixels must add up to S with `level_starts` too, as Deformable-DETR's layer asserts.
  bool levels_cover_value = false;
};

/// Where the gradients go, each in the shape of its operand. Absent ones are not computed.
struct DeformAttnGradients {
  View value;
  View locations;
  View weights;
  View reference_points;
};

/// Writes `output` [N, Q, M * D], in `value`'s dtype. Bit-repeatable.
FATOPS_API Status ms_deformable_im2col(const DeformAttnInputs& inputs, const View& output, const Context& context);

/// Overwrites `gradients`, given `grad_output` [N, Q, M * D]. Only the fused form reads `output`, the forward result.
/// On a GPU, `gradients.value` is bit-repeatable only with `Context::deterministic`; the others always are.
FATOPS_API Status ms_deformable_col2im(const DeformAttnInputs& inputs, const View& output, const View& grad_output,
                                       const DeformAttnGradients& gradients, const Context& context);

}  // namespace fatops
