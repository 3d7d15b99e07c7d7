"""DAIN's operators in plain PyTorch. Flows must be fp32 or fp64, since positions are worked out in their dtype."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _landings(flow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each pixel lands inside the frame, and where, or else 0: each [N, 1, H, W]."""
    height, width = flow.shape[2:]
    x = flow[:, :1] + torch.arange(width, device=flow.device)
    y = flow[:, 1:] + torch.arange(height, device=flow.device)[:, None]
    inside = (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
    return inside, x.masked_fill(~inside, 0), y.masked_fill(~inside, 0)


def _pixels(rows: Tensor, columns: Tensor, like: Tensor) -> Tensor:
    """Clamped indices into `like.flatten(2)`, for each of its channels."""
    height, width = like.shape[2:]
    return (rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)).expand_as(like).flatten(2)


def flow_projection(
    flow: Tensor, weight: Tensor | None = None, fill_holes: bool = False, *, return_count: bool = False
) -> Any:
    inside, x, y = _landings(flow.detach())
    weight = (torch.ones_like(x) if weight is None else weight).masked_fill(~inside, 0)
    terms = torch.cat([-weight * flow.masked_fill(~inside, 0), weight], dim=1)
    sums = torch.zeros_like(terms).flatten(2)
    for down, right in itertools.product((0, 1), repeat=2):
        sums = sums.scatter_add(2, _pixels(y.long() + down, x.long() + right, terms), terms.flatten(2))
    total, count = sums.view_as(terms).split([2, 1], dim=1)
    holes = count <= 0
    output = (total / count.masked_fill(holes, 1)).masked_fill(holes, 0)
    if fill_holes:
        output = torch.where(holes, _mean_of_nearest(output.detach(), count.detach()), output)
    return (output, count.detach()) if return_count else output


def _mean_of_nearest(output: Tensor, count: Tensor) -> Tensor:
    values = torch.cat([output, (count > 0).to(output.dtype)], dim=1)
    sums = torch.zeros_like(values)
    is_hit = (count != 0).long()
    for axis, margin in ((2, [0, 0, 1, 1]), (3, [1, 1])):
        # Slot k holds a line's k-th hit, from 1. The pixels between hits add only zeros.
        ranks = is_hit.cumsum(axis).expand_as(values)
        hits = functional.pad(torch.zeros_like(values), margin).scatter_add(axis, ranks, values)
        sums = sums + hits.gather(axis, ranks - is_hit) + hits.gather(axis, ranks + 1)
    return sums[:, :2] / sums[:, 2:].clamp(min=1)


def filter_interpolation(image: Tensor, flow: Tensor, filter: Tensor) -> Tensor:
    """One `gather` for each tap."""
    height, width = image.shape[2:]
    size = round(int(filter.shape[1]) ** 0.5)
    half = size // 2
    inside, x, y = _landings(flow)
    valid = inside & (flow[:, :1].abs() < width / 2) & (flow[:, 1:].abs() < height / 2)
    columns, rows = x.detach().long(), y.detach().long()
    right, down = x - columns, y - rows
    output = torch.zeros_like(image)
    for tap, coefficient in enumerate(filter.split(1, dim=1)):
        j, i = divmod(tap, size)
        weight = (1 - down if j < half else down) * (1 - right if i < half else right) * coefficient
        taken = image.flatten(2).gather(2, _pixels(rows + 1 - half + j, columns + 1 - half + i, image))
        output = output + weight.to(image.dtype) * taken.view_as(image)
    return torch.where(valid, output, image)


def correlation(
    a: Tensor,
    b: Tensor,
    max_displacement: int = 4,
    *,
    kernel_size: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    padding: int | None = None,
) -> Tensor:
    """One product and one mean for each displacement."""
    padding = max_displacement + kernel_size // 2 if padding is None else padding
    a, b = functional.pad(a, [padding] * 4), functional.pad(b, [padding] * 4)
    height, width = (size - 2 * max_displacement for size in a.shape[2:])

    def shifted(array: Tensor, down: int, right: int) -> Tensor:
        return array.narrow(2, max_displacement + down, height).narrow(3, max_displacement + right, width)

    farthest = max_displacement // stride2 * stride2
    shifts = itertools.product(range(-farthest, farthest + 1, stride2), repeat=2)
    centre = shifted(a, 0, 0)
    volume = torch.stack([(centre * shifted(b, *shift)).mean(1) for shift in shifts], dim=1)
    return volume if kernel_size == stride1 == 1 else functional.avg_pool2d(volume, kernel_size, stride1)
