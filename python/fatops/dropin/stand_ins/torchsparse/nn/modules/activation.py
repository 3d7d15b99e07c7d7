"""PyTorch's activations, on the features."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..utils import fapply


class ReLU(nn.ReLU):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)
