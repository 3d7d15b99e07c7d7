"""Deformable convolution in plain PyTorch, for operands of one dtype."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_FAR = 2.0**28


def _pair(value: int | Sequence[int]) -> Sequence[int]:
    return (value, value) if isinstance(value, int) else value


def _split(offset: Tensor, taps: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: whether each sample lies inside, the pixel before it, and how far beyond that it is."""
    is_near = offset.detach().float().abs() < _FAR  # In fp16, _FAR would overflow.
    offset = offset.masked_fill(~is_near, 0)
    whole = offset.detach().floor()
    before, fraction = whole.long() + taps, offset - whole
    return is_near & ((before >= 0) | ((before == -1) & (fraction > 0))) & (before < size), before, fraction


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """One `gather` for each corner, and a matrix product."""
    outputs, group_channels, *kernel = map(int, weight.shape)
    taps, channels = kernel[0] * kernel[1], int(input.shape[1])
    groups, offset_groups = channels // group_channels, int(offset.shape[1]) // (2 * taps)
    batch, _, height, width = input.shape
    out_size = offset.shape[2:]
    area = out_size[0] * out_size[1]

    # Everything about the samples is [N, G, 1, K, output height, output width].
    offset = offset.reshape(batch, offset_groups, 1, taps, 2, *out_size)
    axes = []
    for axis, (step, margin, gap) in enumerate(zip(_pair(stride), _pair(padding), _pair(dilation))):
        in_kernel = [divmod(tap, kernel[1])[axis] * gap - margin for tap in range(taps)]
        first = torch.arange(out_size[axis], device=input.device) * step
        places = torch.stack([first + place for place in in_kernel]).unsqueeze(2 - axis)
        axes.append(_split(offset[:, :, :, :, axis], places, input.shape[2 + axis]))
    (in_rows, top, down), (in_columns, left, right) = axes
    outside = ~(in_rows & in_columns)

    # A border of zeros holds the corners outside the image, and its first pixel all four of a sample outside.
    shape = (batch, offset_groups, channels // offset_groups)
    padded = functional.pad(input, [1, 1, 1, 1]).reshape(*shape, (height + 2) * (width + 2))
    down, right = down.masked_fill(outside, 0), right.masked_fill(outside, 0)

    def corner(below: int, beyond: int) -> Tensor:
        index = ((top + (below + 1)) * (width + 2) + left + (beyond + 1)).masked_fill(outside, 0)
        return padded.gather(3, index.flatten(3).expand(*shape, -1)).reshape(*shape, taps, *out_size)

    upper, lower = ((1 - right) * corner(below, 0) + right * corner(below, 1) for below in (0, 1))
    columns = (1 - down) * upper + down * lower
    if mask is not None:
        columns = columns * mask.reshape(batch, offset_groups, 1, taps, *out_size).masked_fill(outside, 0)
    matrices = weight.reshape(groups, outputs // groups, group_channels * taps)
    output = (matrices @ columns.reshape(batch, groups, group_channels * taps, area)).reshape(batch, outputs, *out_size)
    return output if bias is None else output + bias[:, None, None]
