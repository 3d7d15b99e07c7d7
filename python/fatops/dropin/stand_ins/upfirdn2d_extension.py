"""fatops in place of the compiled extension below rosinality's and BasicSR's `upfirdn2d`."""

from __future__ import annotations

import torch
from torch import Tensor

import fatops

__all__ = ["upfirdn2d"]


@torch.no_grad()
def upfirdn2d(
    input: Tensor,
    kernel: Tensor,
    up_x: int,
    up_y: int,
    down_x: int,
    down_y: int,
    pad_x0: int,
    pad_x1: int,
    pad_y0: int,
    pad_y1: int,
) -> Tensor:
    """`input` and the result are [planes, height, width, channels]. Callers pass one channel."""
    if input.ndim != 4:
        raise ValueError(f"input must have shape [planes, height, width, channels], got {list(input.shape)}")
    padding = (pad_x0, pad_x1, pad_y0, pad_y1)
    result = fatops.upfirdn2d(input.permute(0, 3, 1, 2).contiguous(), kernel, (up_x, up_y), (down_x, down_y), padding)
    # Networks change the result in place, which autograd refuses for a view that was made inside a Function.
    return result.permute(0, 2, 3, 1).contiguous().detach()
