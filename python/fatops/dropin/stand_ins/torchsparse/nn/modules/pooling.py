"""Pooling over each batch item, to a plain [B, C]."""

from __future__ import annotations

from torch import Tensor, nn

from ...tensor import SparseTensor
from ..functional import global_avg_pool, global_max_pool


class GlobalAvgPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return global_max_pool(input)
