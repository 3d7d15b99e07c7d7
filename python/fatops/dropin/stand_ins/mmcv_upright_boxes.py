"""The overlaps and the host's NMS of `mmcv._ext`, for (x1, y1, x2, y2). `offset` is added to every width and height."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fatops._for_dropins import as_float, as_int, expect_floats, refuse_onnx_export, widened
from fatops.dropin._buffers import expect_beside, expect_boxes, expect_shape, fill, fill_start
from fatops.dropin._sampling import area

_NAIVE, _LINEAR, _GAUSSIAN = range(3)


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int = 0, aligned: bool = False, offset: int = 0
) -> None:
    """The shared area over the union for `mode` 0, or over the first box's area for 1."""
    expect_boxes(4, bboxes1=bboxes1, bboxes2=bboxes2)
    expect_beside("bboxes2", bboxes2, "bboxes1", bboxes1)
    mode, offset = as_int("mode", mode, 0, 1), as_int("offset", offset, 0, 1)
    a, b = widened(bboxes1.detach()), widened(bboxes2.detach())
    if aligned:
        expect_shape("bboxes2", b, a.shape)
    else:
        a = a[:, None]
    sides = torch.minimum(a[..., 2:], b[:, 2:]) - torch.maximum(a[..., :2], b[:, :2]) + offset
    shared = area(sides.clamp(min=0))
    area_a, area_b = (area(boxes[..., 2:] - boxes[..., :2] + offset) for boxes in (a, b))
    fill("ious", ious, shared / (area_a if mode else area_a + area_b - shared).clamp(min=offset))


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Writes each pick and its lowered score to a row of `dets` [N, 5], and returns the picks' indices."""
    refuse_onnx_export("softnms", "its picks depend on the boxes' values. Export the model without this step")
    expect_boxes(4, boxes=boxes)
    expect_floats("scores", scores)
    expect_shape("scores", scores, boxes.shape[:1])
    expect_shape("dets", dets, (len(boxes), 5))
    method, offset = as_int("method", method, _NAIVE, _GAUSSIAN), as_int("offset", offset, 0, 1)
    threshold, lowest = as_float("iou_threshold", iou_threshold), as_float("min_score", min_score)
    if method == _GAUSSIAN and not as_float("sigma", sigma) > 0:
        raise ValueError(f"sigma must be above 0, got {sigma}")

    # Each round depends on the last and is small, which suits NumPy. A box is a column.
    table = torch.cat([boxes.T.float(), scores[None].float()]).detach().cpu().numpy()
    order = np.arange(len(boxes), dtype=np.int64)
    picked, live = 0, len(boxes)
    while picked < live:
        best = picked + int(table[4, picked:live].argmax())
        table[:, [picked, best]], order[[picked, best]] = table[:, [best, picked]], order[[best, picked]]
        picked += 1
        rest = table[:, picked:live]
        iou = _iou(table[:4, picked - 1 : picked], rest[:4], offset)
        if method == _GAUSSIAN:
            rest[4] *= np.exp(-iou * iou / float(sigma))
        else:
            rest[4] *= np.where(iou >= threshold, 1 - iou if method == _LINEAR else 0, 1)
        # The last boxes that stay fill the gaps, last first. That order settles later ties.
        drops = rest[4] < lowest
        staying = len(drops) - int(drops.sum())
        gaps = picked + np.flatnonzero(drops[:staying])
        live = picked + staying
        movers = live + np.flatnonzero(~drops[staying:])[::-1]
        table[:, gaps], order[gaps] = table[:, movers], order[movers]
    fill_start("dets", dets, torch.from_numpy(table[:, :live].T))
    return torch.from_numpy(order[:live]).to(boxes.device)


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """For boxes with their scores [N, 5]: each one that NMS keeps, followed by those that reach the IoU with it."""
    expect_boxes(5, dets=dets)
    threshold = as_float("iou_threshold", iou_threshold)
    table = widened(dets.detach()).T.cpu().numpy()
    waiting, groups = np.argsort(-table[4], kind="stable"), []
    while len(waiting):
        joins = _iou(table[:4, waiting[:1]], table[:4, waiting], 0) >= threshold
        joins[0] = True
        groups.append(waiting[joins].tolist())
        waiting = waiting[~joins]
    return groups


def _iou(box: np.ndarray, others: np.ndarray, offset: int) -> np.ndarray:
    sides = np.maximum(np.minimum(box[2:], others[2:]) - np.maximum(box[:2], others[:2]) + offset, 0)
    own, theirs, shared = (w * h for w, h in (box[2:] - box[:2] + offset, others[2:] - others[:2] + offset, sides))
    # Two empty boxes would give 0 / 0, and a score of NaN would then be picked first.
    return np.divide(shared, own + theirs - shared, out=np.zeros_like(shared), where=shared > 0)
