"""fatops in place of the compiled plugin below StyleGAN's `torch_utils.ops.upfirdn2d`."""

from __future__ import annotations

import torch
from torch import Tensor

import fatops

__all__ = ["upfirdn2d"]


@torch.no_grad()
def upfirdn2d(
    x: Tensor,
    f: Tensor,
    up_x: int,
    up_y: int,
    down_x: int,
    down_y: int,
    left: int,
    right: int,
    top: int,
    bottom: int,
    flip: bool,
    gain: float,
) -> Tensor:
    return fatops.upfirdn2d(x, f, (up_x, up_y), (down_x, down_y), (left, right, top, bottom), flip, gain)
