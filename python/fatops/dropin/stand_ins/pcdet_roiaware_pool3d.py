"""fatops in place of the points in boxes of OpenPCDet's `roiaware_pool3d_cuda`, each with the original's margin."""

from __future__ import annotations

from torch import Tensor

from fatops._for_dropins import expect_floats, expect_tensor, run_into

__all__ = ["points_in_boxes_cpu", "points_in_boxes_gpu"]


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, output: Tensor) -> int:
    run_into("points_in_boxes", (points, boxes, 1e-5, False), output)
    return 1


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, output: Tensor) -> int:
    expect_floats("boxes", boxes, 2, "[T, 7]")
    expect_floats("points", points, 2, "[N, 3]")
    expect_tensor("output", output)
    run_into("points_in_boxes_mask", (points[None], boxes[None], 1e-2, False), output[None])
    return 1
