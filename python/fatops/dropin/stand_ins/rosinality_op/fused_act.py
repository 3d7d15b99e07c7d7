"""A bias on axis 1, a leaky ReLU and a gain, as rosinality names them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

import fatops

__all__ = ["FusedLeakyReLU", "fused_leaky_relu"]


def fused_leaky_relu(
    input: Tensor, bias: Tensor | None = None, negative_slope: float = 0.2, scale: float = math.sqrt(2)
) -> Tensor:
    return fatops.bias_act(input, bias, 1, "lrelu", negative_slope, scale)


class FusedLeakyReLU(torch.nn.Module):
    def __init__(
        self, channel: int, bias: bool = True, negative_slope: float = 0.2, scale: float = math.sqrt(2)
    ) -> None:
        super().__init__()
        if isinstance(bias, float):  # BasicSR's class has the slope in this place.
            raise TypeError(f"bias must be True or False, got {bias}; pass negative_slope by name")
        self.bias = torch.nn.Parameter(torch.zeros(channel)) if bias else None
        self.negative_slope = negative_slope
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return fused_leaky_relu(input, self.bias, self.negative_slope, self.scale)
