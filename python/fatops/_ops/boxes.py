"""Rotated boxes: their overlaps, non-maximum suppression, and the points inside them.

A box is (x, y, w, h, angle), or (x, y, z, dx, dy, dz, angle) with z at its centre. Angles are in radians, and turn the
x axis towards the y axis. The arithmetic is fp32 for every dtype, and gives the same bits on the CPU and the GPU.
"""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array
from fatops._backends.description import Result
from fatops._backends.operator import Operator


def box_overlap(a: Array, b: Array, measure: str = "iou", *, paired: bool = False) -> Array:
    """How much the rectangles of `a` [N, 5 or 7] and `b` [M, 5 or 7] overlap, seen from above. It has no gradient.

    Args:
        measure: With I the shared area, "iou" is I / max(A + B - I, 1e-8), "iof" is I / A, and "area" is I.
        paired: Each row of `a` meets only the same row of `b`.

    Returns:
        [N, M], or [N] if paired, in `a`'s dtype.
    """
    return OVERLAP(a, b, measure, paired)


def nms(
    boxes: Array, scores: Array | None, threshold: float, *, ignore_angle: bool = False, padded: bool = False
) -> Array:
    """Goes down the boxes by score, and keeps each unless its IoU with a kept one is above `threshold`.

    Args:
        boxes: [N, 5 or 7], or [N, 4] for (left, top, right, bottom). z and dz play no part.
        scores: [N], or None if the boxes are in order already. Of equal scores, the lowest index comes first.
        ignore_angle: Takes every angle as 0.
        padded: Fills the result up to N with -1. Then nothing waits for the GPU, and the call compiles and captures.

    Returns:
        The int64 indices of the kept boxes, best first.
    """
    keep, count = NMS(boxes, scores, threshold, ignore_angle)
    return keep if padded else keep[: count.item()]


def points_in_boxes(points: Array, boxes: Array, *, margin: float = 0.0, z_is_bottom: bool = False) -> Array:
    """int32 [B, N]: the first of `boxes` [B, T, 7] that holds each of `points` [B, N, 3], or -1.

    At (u, v, w) in a box's frame, a point is inside if |u| < dx / 2 + margin, |v| < dy / 2 + margin and |w| <= dz / 2.
    `z_is_bottom` takes a box's z as its lowest, as MMDetection3D does.
    """
    return FIRST_BOX(points, boxes, margin, z_is_bottom)


def points_in_boxes_mask(points: Array, boxes: Array, *, margin: float = 0.0, z_is_bottom: bool = False) -> Array:
    """int32 [B, T, N]: 1 where a box holds a point, by the rule of `points_in_boxes`, and otherwise 0."""
    return BOX_MASK(points, boxes, margin, z_is_bottom)


def _overlap_shapes(a: Array, b: Array, measure: str, paired: bool) -> list[Result]:
    return [Result([a.shape[0]] if paired else [a.shape[0], b.shape[0]])]


def _mask_shapes(points: Array, boxes: Array, *others: Any) -> list[Result]:
    return [Result([points.shape[0], boxes.shape[1], points.shape[1]], "int32")]


OVERLAP = Operator("box_overlap", _overlap_shapes)
NMS = Operator("nms", lambda boxes, *others: [Result(boxes.shape[:1], "int64"), Result([1], "int64")])
FIRST_BOX = Operator("points_in_boxes", lambda points, *others: [Result(points.shape[:2], "int32")])
BOX_MASK = Operator("points_in_boxes_mask", _mask_shapes)
