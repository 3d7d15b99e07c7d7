"""Keeps the rows in a box."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...tensor import SparseTensor
from ..functional import spcrop


class SparseCrop(nn.Module):
    def __init__(self, coords_min: Any = None, coords_max: Any = None) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: SparseTensor) -> SparseTensor:
        return spcrop(input, self.coords_min, self.coords_max)
