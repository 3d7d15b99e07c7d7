"""fatops in place of OpenPCDet's `iou3d_nms_cuda`. Boxes have 7 columns, and 1 means success."""

from __future__ import annotations

from torch import Tensor

import fatops
from fatops._for_dropins import run_into
from fatops.dropin._buffers import expect_boxes, expect_shape, fill_start

__all__ = [
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]


def boxes_overlap_bev_gpu(a: Tensor, b: Tensor, output: Tensor) -> int:
    expect_boxes(7, a=a, b=b)
    run_into("box_overlap", (a, b, "area", False), output)
    return 1


def boxes_iou_bev_gpu(a: Tensor, b: Tensor, output: Tensor) -> int:
    expect_boxes(7, a=a, b=b)
    run_into("box_overlap", (a, b, "iou", False), output)
    return 1


def boxes_aligned_overlap_bev_gpu(a: Tensor, b: Tensor, output: Tensor) -> int:
    expect_boxes(7, a=a, b=b)
    expect_shape("output", output, (a.shape[0], 1))
    run_into("box_overlap", (a, b, "area", True), output.squeeze(1))
    return 1


boxes_iou_bev_cpu = boxes_iou_bev_gpu
paired_boxes_overlap_bev_gpu = boxes_aligned_overlap_bev_gpu


def _suppress(boxes: Tensor, keep: Tensor, threshold: float, ignore_angle: bool) -> int:
    expect_boxes(7, boxes=boxes)
    # One copy brings both the indices and their number to the host.
    padded = fatops.nms(boxes, None, threshold, ignore_angle=ignore_angle, padded=True).cpu()
    fill_start("keep", keep, padded)
    return int((padded.numpy() >= 0).sum())


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """For boxes in order. Returns the number of indices that it has put into `keep`."""
    return _suppress(boxes, keep, threshold, False)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    return _suppress(boxes, keep, threshold, True)
