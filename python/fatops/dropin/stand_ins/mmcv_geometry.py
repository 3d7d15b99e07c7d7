"""The box, point and voxel functions of `mmcv._ext`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import fatops
from fatops import sparse
from fatops._for_dropins import expect_floats, expect_tensor, run_into
from fatops.dropin._buffers import expect_boxes, expect_shape, fill, fill_start

__all__ = [
    "box_iou_rotated",
    "dynamic_voxelize_forward",
    "furthest_point_sampling_forward",
    "hard_voxelize_forward",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "nms",
    "nms_rotated",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
]


def box_iou_rotated(a: Tensor, b: Tensor, ious: Tensor, mode_flag: int = 0, aligned: bool = False) -> None:
    """`ious` is flat."""
    expect_boxes(5, a=a, b=b)
    expect_shape("ious", ious, [len(a) if aligned else len(a) * len(b)])
    if mode_flag not in (0, 1):
        raise ValueError(f"mode_flag must be 0 for IoU or 1 for IoF, got {mode_flag!r}")
    output = ious if aligned else ious.view(len(a), len(b))
    run_into("box_overlap", (a, b, "iof" if mode_flag else "iou", aligned), output)


def iou3d_boxes_overlap_bev_forward(a: Tensor, b: Tensor, areas: Tensor) -> None:
    expect_boxes(7, a=a, b=b)
    run_into("box_overlap", (a, b, "area", False), areas)


def _suppress(boxes: Tensor, keep: Tensor, count: Tensor, threshold: float, ignore_angle: bool) -> None:
    expect_boxes(7, boxes=boxes)
    expect_shape("num_out", count, ())
    run_into("nms", (boxes, None, threshold, ignore_angle), keep, count[None])


def iou3d_nms3d_forward(boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float) -> None:
    _suppress(boxes, keep, num_out, nms_overlap_thresh, False)


def iou3d_nms3d_normal_forward(boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float) -> None:
    _suppress(boxes, keep, num_out, nms_overlap_thresh, True)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int = 0) -> Tensor:
    """`offset` is added to every width and height."""
    expect_boxes(4, boxes=boxes)
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:].float() + offset], 1)
    return fatops.nms(boxes, scores, iou_threshold)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Any,
    iou_threshold: float,
    multi_label: Any,
) -> Tensor:
    """Like the original, it ignores the labels."""
    expect_boxes(6 if multi_label else 5, dets_sorted=dets_sorted)
    expect_shape("order", order, dets_sorted.shape[:1])
    return order[fatops.nms(dets_sorted[:, :5], None, iou_threshold)]


def points_in_boxes_part_forward(boxes: Tensor, points: Tensor, output: Tensor) -> None:
    run_into("points_in_boxes", (points, boxes, 0.0, True), output)


def points_in_boxes_all_forward(boxes: Tensor, points: Tensor, output: Tensor) -> None:
    """`output` is [B, N, T]."""
    fill("output", output, fatops.points_in_boxes_mask(points, boxes, z_is_bottom=True).transpose(1, 2))


def points_in_boxes_cpu_forward(boxes: Tensor, points: Tensor, output: Tensor) -> None:
    """For one cloud. `output` is [T, N]."""
    expect_floats("boxes", boxes, 2, "[T, 7]")
    expect_floats("points", points, 2, "[N, 3]")
    expect_tensor("output", output)
    run_into("points_in_boxes_mask", (points[None], boxes[None], 0.0, True), output[None])


def furthest_point_sampling_forward(points: Tensor, scratch: Tensor, output: Tensor, b: int, n: int, m: int) -> None:
    run_into("furthest_point_sample", (points, m), output)


def _expect_three_axes(count: int) -> None:
    if count != 3:
        raise ValueError(f"NDim must be 3, got {count!r}")


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    _expect_three_axes(NDim)
    expect_shape("voxel_num", voxel_num, ())
    found = sparse.hard_voxelize(points, voxel_size, coors_range, max_points, max_voxels)
    fill_start("voxels", voxels, found.points)
    fill_start("coors", coors, found.cells)
    fill_start("num_points_per_voxel", num_points_per_voxel, found.counts)
    voxel_num.fill_(len(found.counts))


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    _expect_three_axes(NDim)
    fill("coors", coors, sparse.voxel_cells(points, voxel_size, coors_range))
