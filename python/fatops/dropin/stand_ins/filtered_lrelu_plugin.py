"""fatops in place of the compiled plugin below StyleGAN3's `torch_utils.ops.filtered_lrelu`.

Its callers differentiate by calling it again, with the filters exchanged and with a tensor of signs that an earlier
call wrote. They never look into that tensor. Here it has one byte for each upsampled pixel.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

import fatops

__all__ = ["filtered_lrelu", "filtered_lrelu_act_"]

_NEGATIVE, _CLAMPED = 1, 2
_DONE = 0


@torch.no_grad()
def filtered_lrelu(
    x: Tensor,
    fu: Tensor,
    fd: Tensor,
    b: Tensor,
    signs: Tensor,
    up: int,
    down: int,
    left: int,
    right: int,
    top: int,
    bottom: int,
    signs_x: int,
    signs_y: int,
    gain: float,
    slope: float,
    clamp: float,
    flip_filter: bool,
    write_signs: bool,
) -> tuple[Tensor, Tensor, int]:
    """The result, the signs that were written, and a status."""
    padding = (left, right, top, bottom)
    if not write_signs and not signs.numel():
        limit = None if clamp == math.inf else clamp
        y = fatops.filtered_lrelu(x, fu, fd, b, up, down, padding, gain, slope, limit, flip_filter)
        return y, torch.empty(0), _DONE
    upsampled = fatops.upfirdn2d(fatops.bias_act(x, b), fu, up, 1, padding, flip_filter, up**2)
    written = filtered_lrelu_act_(upsampled, signs, signs_x, signs_y, gain, slope, clamp, write_signs)
    return fatops.upfirdn2d(upsampled, fd, 1, down, 0, flip_filter), written, _DONE


@torch.no_grad()
def filtered_lrelu_act_(
    x: Tensor, signs: Tensor, signs_x: int, signs_y: int, gain: float, slope: float, clamp: float, write_signs: bool
) -> Tensor:
    """Applies the activation in place, or with `signs` its derivative. `x[..., 0, 0]` lies at the given sign."""
    x *= gain
    if signs.numel():
        right, bottom = signs_x + x.shape[3] - signs.shape[3], signs_y + x.shape[2] - signs.shape[2]
        aligned = torch.nn.functional.pad(signs, (-signs_x, right, -signs_y, bottom))
        x.copy_(torch.where(aligned == _NEGATIVE, x * slope, x)).masked_fill_(aligned == _CLAMPED, 0)
        return torch.empty(0)
    written = (x < 0).to(torch.uint8) if write_signs else torch.empty(0)
    torch.nn.functional.leaky_relu_(x, slope)
    if clamp != math.inf:
        if write_signs:
            written.masked_fill_(x.abs() > clamp, _CLAMPED)
        x.clamp_(-clamp, clamp)
    return written
