"""Linear layers, combinations of tensors with one key, and conversions to and from dense tensors."""

from __future__ import annotations

import functools
import operator
from typing import Any, Sequence

import torch
from torch import nn

from fatops import sparse
from fatops._for_dropins import Rows, dense_rows, expect_dense, expect_kind, expect_same_rows, grid_coordinates

from .MinkowskiCommon import MinkowskiModuleBase
from .MinkowskiSparseTensor import SparseTensor
from .MinkowskiTensorField import TensorField

__all__ = [
    "MinkowskiLinear",
    "MinkowskiStackCat",
    "MinkowskiStackMean",
    "MinkowskiStackSum",
    "MinkowskiStackVar",
    "MinkowskiToDenseTensor",
    "MinkowskiToFeature",
    "MinkowskiToSparseTensor",
    "cat",
    "dense_coordinates",
    "mean",
    "sum",
    "to_sparse",
    "to_sparse_all",
    "var",
]


class MinkowskiLinear(sparse.Linear):
    pass


def _operands(arguments: Sequence[Any]) -> Sequence[Any]:
    """Tensors with one key, given one by one or in a list."""
    tensors = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], (list, tuple)) else arguments
    if not tensors:
        raise ValueError("there must be at least one tensor, got none")
    expect_kind("each tensor", tensors[0], Rows)
    for tensor in tensors[1:]:
        expect_same_rows(tensors[0], tensor)
    return tensors


def cat(*sparse_tensors: Any) -> Any:
    return sparse.cat(*_operands(sparse_tensors))


def sum(*sparse_tensors: Any) -> Any:
    return functools.reduce(operator.add, _operands(sparse_tensors))


_sum = sum


def mean(*sparse_tensors: Any) -> Any:
    tensors = _operands(sparse_tensors)
    return sum(tensors) / len(tensors)


def var(*sparse_tensors: Any) -> Any:
    tensors = _operands(sparse_tensors)
    centre = mean(tensors)
    return mean([(tensor - centre) ** 2 for tensor in tensors])


def dense_coordinates(shape: Sequence[int]) -> torch.Tensor:
    """The coordinates of every site of a tensor [B, C, X1 .. XD]."""
    if len(shape) < 3:
        raise ValueError(f"shape must be [B, C] and at least one more size, got {list(shape)}")
    return grid_coordinates([shape[0], *shape[2:]])


def to_sparse(x: torch.Tensor, format: str | None = None, coordinates: Any = None, device: Any = None) -> SparseTensor:
    """The sites that have a channel other than 0. `format` names the axes, as in "BCXX" or "BXXC"."""
    expect_dense(x)
    axes = "BC".ljust(x.ndim, "X") if format is None else str(format)
    if axes.replace("C", "", 1) != "B".ljust(x.ndim - 1, "X") or axes.find("C") < 1:
        raise ValueError(f"format must be B, then a C and an X for each other axis of {list(x.shape)}, got {format!r}")
    return SparseTensor(*dense_rows(x, keep_zeros=False, channel_axis=axes.index("C")), device=device)


def to_sparse_all(dense_tensor: torch.Tensor, coordinates: torch.Tensor | None = None) -> SparseTensor:
    features, sites = dense_rows(dense_tensor, keep_zeros=True)
    return SparseTensor(features, sites if coordinates is None else coordinates, device=dense_tensor.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Voxelises a field, or converts a dense tensor. As in the original, zeros stay unless `coordinates` is given."""

    def __init__(self, remove_zeros: bool = True, coordinates: torch.Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros = remove_zeros
        self.coordinates = coordinates

    def forward(self, input: Any) -> Any:
        if isinstance(input, TensorField):
            return input.sparse()
        if not isinstance(input, torch.Tensor):
            raise TypeError(f"the input must be a TensorField or a PyTorch tensor, got {type(input).__name__}")
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> torch.Tensor:
        expect_kind("the input", input, SparseTensor)
        return input.to_dense(self.shape)


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Rows) -> torch.Tensor:
        expect_kind("the input", x, Rows)
        return x.features


class MinkowskiStackCat(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return cat([module(x) for module in self])


class MinkowskiStackSum(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return sum([module(x) for module in self])


class MinkowskiStackMean(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return mean([module(x) for module in self])


class MinkowskiStackVar(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return var([module(x) for module in self])
