"""fatops in place of the compiled plugin below StyleGAN's `torch_utils.ops.bias_act`.

Its callers keep the activation's result for the backward pass, so the derivatives here are written in terms of that.
"""

from __future__ import annotations

import torch
from torch import Tensor

import fatops

__all__ = ["bias_act"]

_ACTIVATIONS = dict(enumerate(["linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"], 1))
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@torch.no_grad()
def bias_act(
    x: Tensor,
    b: Tensor,
    saved_x: Tensor,
    saved_y: Tensor,
    dy: Tensor,
    order: int,
    dim: int,
    act: int,
    alpha: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """The activation of `x + b` if `order` is 0. Otherwise `x`, times `dy`, times the derivative of that order.

    Empty tensors are absent ones, and a negative `clamp` is none.
    """
    if act not in _ACTIVATIONS:
        raise ValueError(f"act must be between 1 and {len(_ACTIVATIONS)}, got {act!r}")
    if order not in (0, 1, 2):
        raise ValueError(f"order must be 0, 1 or 2, got {order!r}")
    name, bias, limit = _ACTIVATIONS[act], b if b.numel() else None, clamp if clamp >= 0 else None
    if order == 0:
        y = fatops.bias_act(x, bias, dim, name, alpha, gain, limit)
        return y.clone() if y is x else y
    if name in ("linear", "relu", "lrelu"):
        result = x * (gain if order == 1 else 0)
        if name != "linear":
            slope = alpha if name == "lrelu" else 0
            result = torch.ops.aten.leaky_relu_backward(result, saved_y if gain > 0 else -saved_y, slope, False)
    else:
        wide = torch.promote_types(x.dtype, torch.float32)
        if name == "swish":
            point = fatops.bias_act(saved_x.to(wide), bias, dim)
            saved_y = fatops.bias_act(point, act=name, gain=gain)
        else:
            point = saved_y.to(wide) / (gain or 1)
        result = (x * gain * _smooth_derivatives(name, point)[order - 1]).to(x.dtype)
    if dy.numel():
        result *= dy
    if limit is not None and saved_y.numel():
        # A clamp that rounds down in 16 bits, as 181.02 does, would otherwise never seem to have acted.
        limit = torch.tensor(limit, dtype=saved_y.dtype, device="cpu").item()
        result = torch.ops.aten.hardtanh_backward(result, saved_y, -limit, limit)
    return result.to(x.dtype)


def _smooth_derivatives(name: str, point: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second. `point` is the activation's result, except for swish, where it is the argument."""
    if name == "tanh":
        first = 1 - point.square()
        return first, -2 * point * first
    if name == "sigmoid":
        first = point * (1 - point)
        return first, first * (1 - 2 * point)
    if name == "softplus":
        first = -torch.expm1(-point)
        return first, first * (1 - first)
    if name == "swish":
        sigmoid = point.sigmoid()
        bell = sigmoid * (1 - sigmoid)
        return sigmoid + point * bell, bell * (2 + point * (1 - 2 * sigmoid))
    scale, offset = (_SELU_SCALE, _SELU_SCALE * _SELU_ALPHA) if name == "selu" else (1.0, 1.0)
    return (point + offset).masked_fill(point > 0, scale), (point + offset).masked_fill(point > 0, 0)
