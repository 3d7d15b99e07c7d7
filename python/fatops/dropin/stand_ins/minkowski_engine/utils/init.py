"""Initial weights."""

from __future__ import annotations

import math
from typing import Any

import torch


def _calculate_fan_in_and_fan_out(tensor: torch.Tensor) -> tuple[int, int]:
    """For a kernel [K, C_in, C_out]. A matrix is read as [C_out, C_in], as in the original, so that seeds reproduce."""
    shape = tensor.shape
    if tensor.ndim < 2:
        raise ValueError(f"tensor must have at least 2 axes, got shape {list(shape)}")
    return (shape[1], shape[0]) if tensor.ndim == 2 else (shape[0] * shape[1], shape[0] * shape[2])


def _calculate_correct_fan(tensor: torch.Tensor, mode: str) -> int:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def kaiming_normal_(
    tensor: torch.Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> torch.Tensor:
    fan = _calculate_correct_fan(tensor, mode)
    if tensor.numel() == 0:
        return tensor
    with torch.no_grad():
        return tensor.normal_(0, torch.nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fan))
