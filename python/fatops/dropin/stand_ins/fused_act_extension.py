"""fatops in place of the compiled extension below rosinality's and BasicSR's `fused_leaky_relu`."""

from __future__ import annotations

import torch
from torch import Tensor

import fatops

__all__ = ["fused_bias_act"]

_LINEAR, _LEAKY_RELU = 1, 3


@torch.no_grad()
def fused_bias_act(
    input: Tensor, bias: Tensor, refer: Tensor, act: int, grad: int, alpha: float, scale: float
) -> Tensor:
    """The activation of `input + bias` if `grad` is 0, or that sum times the derivative of order `grad`.

    The derivative is taken where the activation gave `refer`. An empty `bias` or `refer` is an absent one.
    """
    if act not in (_LINEAR, _LEAKY_RELU):
        raise ValueError(f"act must be 1 (linear) or 3 (leaky ReLU), got {act!r}")
    if grad not in (0, 1, 2):
        raise ValueError(f"grad must be 0, 1 or 2, got {grad!r}")
    x, b = input.contiguous(), bias.flatten() if bias.numel() else None
    if grad == 2:
        return torch.zeros_like(x)
    slope = alpha if act == _LEAKY_RELU else 1.0
    if grad == 0 or act == _LINEAR:
        return fatops.bias_act(x, b, 1, "lrelu", slope, scale)
    if refer.numel() != x.numel():
        raise ValueError(f"refer must have the shape of input, {list(x.shape)}, got {list(refer.shape)}")
    x = x if b is None else fatops.bias_act(x, b)
    return torch.ops.aten.leaky_relu_backward(x, refer.contiguous().view_as(x).to(x.dtype), slope, False).mul_(scale)
