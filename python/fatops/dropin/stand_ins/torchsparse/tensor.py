"""The two tensors. They hold whatever they are given, also NumPy arrays in a loader."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from fatops._for_dropins import Located, SiteRows, Sites, expect_tensor

from ._version_2 import refusal, refuse_keywords
from .utils import make_ntuple

__all__ = ["PointTensor", "SparseTensor"]

Self = TypeVar("Self", bound="_Movable")


class _Movable:
    """These methods change the object, and return it."""

    F: Any
    C: Any

    def to(self: Self, device: Any, non_blocking: bool = True) -> Self:
        self.F, self.C = (part.to(device, non_blocking=non_blocking) for part in (self.F, self.C))
        return self

    def cuda(self: Self) -> Self:
        self.F, self.C = self.F.cuda(), self.C.cuda()
        return self

    def cpu(self: Self) -> Self:
        self.F, self.C = self.F.cpu(), self.C.cpu()
        return self

    def detach(self: Self) -> Self:
        self.F, self.C = self.F.detach(), self.C.detach()
        return self

    def half(self: Self) -> Self:
        self.F = self.F.half()
        return self


class SparseTensor(_Movable, SiteRows):
    """Features at int32 coordinates (x, y, z, batch), which are multiples of the stride.

    Attributes:
        cmaps: For each stride, the coordinates that were first seen there.
        kmaps: The layers' maps. A result shares this and `cmaps` with its input.
    """

    def __init__(self, feats: Any, coords: Any, stride: Any = 1, **others: Any) -> None:
        refuse_keywords(others)
        self.feats, self.coords, self.stride = feats, coords, make_ntuple(stride, 3)
        self.cmaps: dict[tuple[int, ...], Tensor] = {}
        self.kmaps: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        is_newer = name in ("spatial_range", "_caches")
        raise AttributeError(refusal(name) if is_newer else f"{type(self).__name__!r} object has no attribute {name!r}")

    def __add__(self, other: SparseTensor) -> SparseTensor:
        return self._with(self.feats + other.feats)

    @property
    def F(self) -> Any:
        return self.feats

    @F.setter
    def F(self, feats: Any) -> None:
        self.feats = feats

    @property
    def C(self) -> Any:
        return self.coords

    @C.setter
    def C(self, coords: Any) -> None:
        self.coords = coords

    @property
    def s(self) -> tuple[int, ...]:
        return self.stride

    @s.setter
    def s(self, stride: Any) -> None:
        self.stride = make_ntuple(stride, 3)

    def _with(self, feats: Tensor) -> SparseTensor:
        result = object.__new__(SparseTensor)
        result.feats, result.coords, result.stride = feats, self.coords, self.stride
        result.cmaps, result.kmaps = self.cmaps, self.kmaps
        return result

    def _locate(self) -> Located:
        expect_int32_rows("coords", self.coords, 4)
        key = ("sites", self.stride)
        located = self.kmaps[key] = Located.now(self.kmaps.get(key), self.coords, batch_last=True)
        return located

    def _recorded(self) -> tuple[Tensor, Sites, dict[str, Any]]:
        return self.feats, self._locate().sites, {"stride": list(self.stride)}


class PointTensor(_Movable):
    """Features at real positions, with dictionaries in which models keep the links to their voxels."""

    def __init__(self, feats: Any, coords: Any, idx_query: Any = None, weights: Any = None) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: PointTensor) -> PointTensor:
        result = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        result.additional_features = self.additional_features
        return result


def expect_sparse(x: Any) -> None:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"the input must be a torchsparse.SparseTensor, got {type(x).__name__}")


def expect_int32_rows(name: str, rows: Any, columns: int) -> None:
    expect_tensor(name, rows)
    if rows.dtype != torch.int32 or rows.shape[1:] != (columns,):
        raise ValueError(f"{name} must be int32 [n, {columns}], got {rows.dtype} {list(rows.shape)}")
