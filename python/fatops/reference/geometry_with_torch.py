"""The box and point operators in plain PyTorch, as the benchmark's baseline. Boxes have 7 columns and are proper."""

from __future__ import annotations

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 2**26  # The pairs that ball query holds at once.


def _in_frame(x: Tensor, y: Tensor, angle: Tensor) -> Tensor:
    return torch.stack([x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()], -1)


def _shared_areas(a: Tensor, b: Tensor) -> Tensor:
    """Row by row. Each side of `b` is cut where it crosses a side's line of `a`, and then clamped into `a`."""
    x, y = (b[:, None, 3:5] / 2 * b.new_tensor([[1, -1], [1, 1], [-1, 1], [-1, -1]])).unbind(-1)
    centre = _in_frame(b[:, :1] - a[:, :1], b[:, 1:2] - a[:, 1:2], a[:, 6:])
    corners, half = centre + _in_frame(x, y, a[:, 6:] - b[:, 6:]), a[:, None, 3:5] / 2
    sides = corners.roll(-1, 1) - corners
    cuts = torch.cat([(half - corners) / sides, (-half - corners) / sides, torch.zeros_like(x[..., None])], -1)
    outline = corners[:, :, None] + cuts.nan_to_num(0).clamp(0, 1).sort()[0][..., None] * sides[:, :, None]
    x, y = outline.flatten(1, 2).clamp(-half, half).unbind(-1)
    return (x * y.roll(-1, 1) - y * x.roll(-1, 1)).sum(1) / 2


def box_overlap(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of all pairs. Only those whose circles meet are computed."""
    reach = (a[:, 3:5].norm(dim=1)[:, None] + b[:, 3:5].norm(dim=1)) / 2
    rows, columns = (torch.hypot(a[:, None, 0] - b[:, 0], a[:, None, 1] - b[:, 1]) < reach).nonzero().unbind(1)
    shared = _shared_areas(a[rows], b[columns])
    unions = a[rows, 3] * a[rows, 4] + b[columns, 3] * b[columns, 4] - shared
    return torch.zeros_like(reach).index_put_((rows, columns), shared / unions)


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Padded with -1. The walk down the boxes is on the host."""
    order = scores.sort(descending=True, stable=True)[1]
    suppresses = (box_overlap(boxes[order], boxes[order]) > threshold).triu_(1).cpu().numpy()
    is_gone = suppresses.diagonal().copy()
    for rank, row in enumerate(suppresses):
        if not is_gone[rank]:
            is_gone |= row
    kept = order[torch.from_numpy(~is_gone).to(order.device)]
    return torch.nn.functional.pad(kept, [0, len(order) - len(kept)], value=-1)


def points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    dx, dy, dz = (points[:, :, None] - boxes[:, None, :, :3]).unbind(-1)
    half = boxes[:, None, :, 3:6] / 2
    is_inside = (_in_frame(dx, dy, boxes[:, None, :, 6]).abs() < half[..., :2]).all(-1) & (dz.abs() <= half[..., 2])
    return is_inside.byte().argmax(-1).masked_fill_(~is_inside.any(-1), -1).int()


def _squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    x, y, z = (points[:, None] - centres[:, :, None]).square_().unbind(-1)
    return x + y + z


def furthest_point_sample(points: Tensor, picks: int) -> Tensor:
    distances = torch.full_like(points[:, None, :, 0], 1e10)
    chosen = [torch.zeros(len(points), 1, dtype=torch.long, device=points.device)]
    for _ in range(1, picks):
        distances = distances.minimum(
            _squared_distances(points, points.gather(1, chosen[-1][..., None].expand(-1, 1, 3)))
        )
        chosen.append(distances.argmax(-1))
    return torch.cat(chosen, 1).int()


def ball_query(points: Tensor, centres: Tensor, radius: float, neighbors: int) -> Tensor:
    count, limit = points.shape[1], torch.tensor(radius).square().item()
    indices = torch.arange(count, dtype=torch.int32, device=points.device)
    blocks = centres.split(max(_BLOCK_ELEMENTS // points[..., 0].numel(), 1), 1)
    marked = (indices.masked_fill(_squared_distances(points, block) >= limit, count) for block in blocks)
    first = torch.cat([each.topk(neighbors, largest=False)[0] for each in marked], 1)
    first = torch.where(first == count, first[..., :1], first)
    return first.masked_fill_(first == count, -1)
