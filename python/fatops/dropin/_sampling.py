"""What the stand-ins that are written in PyTorch share."""

from __future__ import annotations

from typing import Callable, Sequence

import torch
from torch import Tensor

from fatops._for_dropins import expect_floats
from fatops.dropin._buffers import expect_shape


def clamped_corners(y: Tensor, x: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The four pixels of a bilinear read that is clamped to the image, and their shares, along a new last axis."""
    rows, row_shares = _neighbours(y, height)
    columns, column_shares = _neighbours(x, width)
    pixels = rows[..., :, None] * width + columns[..., None, :]
    return pixels.flatten(-2), (row_shares[..., :, None] * column_shares[..., None, :]).flatten(-2)


def _neighbours(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    clamped = position.detach().clamp(0, size - 1)
    position = torch.where(clamped == position, position, clamped)  # In PyTorch 2.16, `clamp` has no slope at a bound.
    low = position.detach().nan_to_num().long()  # A position that is NaN still gives NaN, through its shares.
    fraction = position - low
    return torch.stack([low, low + 1], -1).clamp(max=size - 1), torch.stack([1 - fraction, fraction], -1)


def area(sides: Tensor) -> Tensor:
    """Of pairs along the last axis. On a GPU, PyTorch would compile `prod` at its first use."""
    return sides[..., 0] * sides[..., 1]


def gradients_of(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor) -> list[Tensor]:
    """An extension's backward function, from its forward one. The gradients have the inputs' dtypes."""
    expect_floats("grad_output", grad_output)
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
    expect_shape("grad_output", grad_output, output.shape)
    found = torch.autograd.grad(output, leaves, grad_output.to(output.dtype), allow_unused=True)
    return [torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in zip(leaves, found)]
