"""Layers that take or give a list of sparse tensors."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from fatops._for_dropins import expect_shape

from .core import SparseConvTensor, expect_sparse
from .modules import SparseModule


def _features_of(tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    if not tensors:
        raise ValueError("the input must be a list of sparse tensors, got an empty one")
    for x in tensors:
        expect_sparse(x)
        expect_shape(x.features, len(tensors[0].features), None)
    return [x.features for x in tensors]


class JoinTable(SparseModule):
    """Joins the channels, row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        features = _features_of(input)
        return input[0].replace_feature(torch.cat(features, 1))


class AddTable(SparseModule):
    """Adds row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *others = _features_of(input)
        return input[0].replace_feature(sum(others, first))


class ConcatTable(SparseModule):
    """Gives the list of each child's result."""

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]

    def add(self, module: nn.Module) -> ConcatTable:
        self.add_module(str(len(self._modules)), module)
        return self
