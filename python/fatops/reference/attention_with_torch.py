"""Deformable attention from PyTorch's own functions, on the arguments of the described operators.

Unlike `grid_sample`, it takes tables of levels that are tensors, and has derivatives of every kind.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _wide_dtype(value: Tensor) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)


class Points:
    """The levels' `shapes`, `starts` and `counts` of points.

    For each of a head's T points, it has the `level`, and that level's `size` (width, height), `start` and `count`.
    """

    def __init__(self, value: Tensor, locations: Tensor, shapes: Any, starts: Any, *lists: Any, cover: bool) -> None:
        shapes_list, starts_list, points_per_level = lists
        shapes = torch.tensor(shapes_list).view(-1, 2) if shapes is None else shapes
        self.shapes = shapes = shapes.to(value.device, torch.int64)
        areas = shapes[:, 0] * shapes[:, 1]
        cover = cover or (starts is None and starts_list is None)
        if starts is None:
            starts = areas.cumsum(0) - areas if starts_list is None else torch.tensor(starts_list)
        self.starts = starts = starts.to(value.device, torch.int64)
        self.counts = counts = points_per_level or [int(locations.shape[4])] * int(shapes.shape[0])
        self.level = [level for level, count in enumerate(counts) for _ in range(count)]
        self.size, self.start = shapes.flip(1)[self.level], starts[self.level]
        self.count = shapes.new_tensor([counts[level] for level in self.level])
        # A table on the GPU has not been checked.
        self.fit = (shapes >= 0).all() & ((starts >= 0) & (starts + areas <= value.shape[1])).all()
        if cover:
            self.fit = self.fit & (areas.sum() == value.shape[1])


def plain_samples(
    value: Tensor, locations: Tensor, weights: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Points, bool]:
    """From `deform_attn`'s arguments: locations [N, Q, M, T, 2], weights [N, Q, M, T], the points, and `discrete`."""
    *tables, discrete = others
    points, dtype = Points(value, locations, *tables, cover=False), _wide_dtype(value)
    return locations.flatten(3, -2).to(dtype), weights.flatten(3).to(dtype), points, discrete


def fused_samples(value: Tensor, offsets: Tensor, logits: Tensor, *others: Any) -> tuple[Tensor, Tensor, Points, bool]:
    """As `plain_samples`, from the arguments of `deform_attn_fused`."""
    reference_points, *tables, discrete, box_scale, cover = others
    points, dtype = Points(value, offsets, *tables, cover=cover), _wide_dtype(value)
    offsets = offsets.flatten(3, -2).to(dtype)
    level = points.level if reference_points.shape[2] > 1 else [0] * len(points.level)
    reference = reference_points.to(dtype)[:, :, level][:, :, None]
    if reference.shape[-1] == 2:
        locations = reference + offsets / points.size
    else:
        locations = reference[..., :2] + offsets * reference[..., 2:] * (box_scale / points.count[:, None].to(dtype))
    return locations, logits.flatten(3).to(dtype).softmax(-1), points, discrete


def sample(value: Tensor, locations: Tensor, weights: Tensor, points: Points, discrete: bool) -> Tensor:
    return _sample_at(value, locations * points.size + (0.5 if discrete else -0.5), weights, points, discrete)


def _sample_at(value: Tensor, place: Tensor, weights: Tensor, points: Points, discrete: bool) -> Tensor:
    """One masked gather of whole rows for each corner. A corner outside its map takes an added pixel of zeros."""
    batch, pixels, heads, channels = value.shape
    wide = value.to(_wide_dtype(value))
    rows = torch.cat([wide, wide.new_zeros(batch, 1, heads, channels)], 1).flatten(0, 2)
    image = torch.arange(batch, device=value.device)[:, None, None, None]
    first_row = image * ((pixels + 1) * heads) + torch.arange(heads, device=value.device)[:, None]
    size = points.size
    is_near = place.isfinite() if discrete else (place > -1) & (place < size)
    is_near = is_near[..., 0] & is_near[..., 1]
    place, weights = place.masked_fill(~is_near[..., None], 0), weights.masked_fill(~is_near, 0)
    corner = (
        torch.minimum(place.detach().clamp(min=0), size.to(place.dtype) - 1) if discrete else place.detach()
    ).floor()
    left, top = corner[..., 0].long(), corner[..., 1].long()
    right_share, lower_share = (place - corner)[..., 0], (place - corner)[..., 1]
    total: Any = 0
    for right, down in [(0, 0)] if discrete else [(0, 0), (1, 0), (0, 1), (1, 1)]:
        column, row = left + right, top + down
        index = points.start + row * size[:, 0] + column
        is_inside = is_near & points.fit & (column >= 0) & (column < size[:, 0]) & (row >= 0) & (row < size[:, 1])
        index = first_row + index.masked_fill(~is_inside, pixels) * heads
        share = weights
        if not discrete:
            share = share * (right_share if right else 1 - right_share) * (lower_share if down else 1 - lower_share)
        taken = rows.index_select(0, index.flatten()).view(*index.shape, channels)
        total = total + (taken * share[..., None]).sum(3)
    return total.flatten(2).masked_fill(~points.fit, float("nan")).to(value.dtype)


def dcnv3(input: Tensor, offset: Tensor, mask: Tensor, *attributes: Any) -> Tensor:
    *window, groups, scale, remove_center = attributes
    height, width = window[0]
    taps = [(i, j) for j in range(width) for i in range(height)]
    if remove_center:
        taps.remove((height // 2, width // 2))
    batch, rows, columns = offset.shape[:3]
    offset = offset.reshape(batch, rows, columns, groups, len(taps), 2).to(_wide_dtype(input))
    positions = []
    for axis, outputs in ((1, columns), (0, rows)):
        kernel_size, stride, padding, dilation = (pair[axis] for pair in window)
        radius = dilation * (kernel_size - 1) // 2
        centres = torch.arange(outputs, device=input.device) * stride + (radius - padding)
        grid = offset.new_tensor([tap[axis] * dilation - radius for tap in taps])
        centres = centres.to(offset.dtype).view(-1, *[1] * (3 - axis))
        positions.append(centres + (grid + offset[..., 1 - axis]) * scale)
    samples = (batch, rows * columns, groups, len(taps))
    place = torch.stack(positions, -1).reshape(*samples, 2)

    value = input.reshape(batch, input.shape[1] * input.shape[2], groups, input.shape[3] // groups)
    level = torch.stack([torch.full((), size, dtype=torch.int64) for size in input.shape[1:3]])[None]
    points = Points(value, place, level, None, None, None, [len(taps)], cover=True)
    output = _sample_at(value, place, mask.reshape(samples).to(place.dtype), points, False)
    return output.view(batch, rows, columns, input.shape[3])
