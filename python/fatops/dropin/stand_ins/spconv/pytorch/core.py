"""The sparse tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fatops._for_dropins import (
    Located,
    Route,
    SiteRows,
    Sites,
    as_int,
    dense_rows,
    dense_sites,
    expect_shape,
    expect_tensor,
    planned,
)

from ..core import ConvAlgo

__all__ = ["ConvAlgo", "IndiceData", "SparseConvTensor"]


class IndiceData(NamedTuple):
    """What a layer saves under its `indice_key`."""

    route: Route
    is_subm: bool
    ksize: list[int]
    dilation: list[int]
    input: Located
    output: Located
    spatial_shape: list[int]
    out_spatial_shape: list[int]


def _as_shape(spatial_shape: Any) -> list[int]:
    sizes = spatial_shape.tolist() if hasattr(spatial_shape, "tolist") else spatial_shape
    if not hasattr(sizes, "__len__"):
        raise TypeError(f"spatial_shape must have an integer for each axis, got {spatial_shape!r}")
    return [as_int("spatial_shape", int(size), 0) for size in sizes]


class SparseConvTensor(SiteRows):
    """Features [N, C] at int32 `indices` [N, 1 + D], the batch index first. It copies, sorts and merges nothing."""

    _located: Located | None = None
    # Projects copy these from one tensor to another.
    thrust_allocator = _timer = int8_scale = None

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        expect_shape(features, None, None)
        expect_tensor("indices", indices)
        self.spatial_shape = _as_shape(spatial_shape)
        columns = 1 + len(self.spatial_shape)
        if indices.dtype != torch.int32 or indices.shape[1:] != (columns,):
            raise ValueError(
                f"indices must be int32 [N, {columns}], the batch index and then a cell of the spatial_shape "
                f"{self.spatial_shape}, got {indices.dtype} {list(indices.shape)}"
            )
        self._features, self.indices, self.batch_size = features, indices, as_int("batch_size", batch_size, 1)
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark, self.force_algo = grid, voxel_num, benchmark, force_algo
        self.benchmark_record: dict[Any, Any] = {}

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """The sites of `x` [B, S1 .. SD, C] at which a channel is not 0, in row-major order."""
        return cls(*dense_rows(x, False, -1), x.shape[1:-1], x.shape[0])

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    def __add__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        return self.replace_feature(
            self._features + (other._features if isinstance(other, SparseConvTensor) else other)
        )

    __radd__ = __add__

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    @property
    def spatial_size(self) -> int:
        return torch.Size(self.spatial_shape).numel()

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        """A new tensor that shares everything else."""
        result = object.__new__(type(self))
        result.__dict__ = self.__dict__.copy()
        result._features = feature
        return result

    def shadow_copy(self) -> SparseConvTensor:
        return self.replace_feature(self._features)

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """[B, C, S1 .. SD], or [B, S1 .. SD, C]."""
        return dense_sites(self._features, planned(self._locate), self._sizes(), channels_first)

    def _sizes(self) -> tuple[int, ...]:
        """The batch size and the spatial shape, to which anything may have been assigned."""
        return (as_int("batch_size", self.batch_size, 1), *_as_shape(self.spatial_shape))

    def _locate(self) -> Located:
        located = self._located = Located.now(self._located, self.indices)
        return located

    def _moved(self, located: Located, spatial_shape: list[int]) -> SparseConvTensor:
        """A new tensor on other rows, whose features are still to be assigned."""
        result = self.replace_feature(self._features)
        result.indices, result._located, result.spatial_shape = located.coordinates, located, list(spatial_shape)
        return result

    def _after(self, data: IndiceData, key: Any) -> SparseConvTensor:
        """`_moved` to a layer's output, with the pairs saved under `key` where only later layers see them."""
        result = self._moved(data.output, data.out_spatial_shape)
        if key is not None:
            result.indice_dict = {**self.indice_dict, key: data}
        return result

    def _recorded(self) -> tuple[Tensor, Sites, dict[str, Any]]:
        batch_size, *spatial_shape = self._sizes()
        return self._features, self._locate().sites, {"spatial_shape": spatial_shape, "batch_size": batch_size}


def expect_sparse(x: Any) -> None:
    if not isinstance(x, SparseConvTensor):
        raise TypeError(f"the input must be a SparseConvTensor, got {type(x).__name__}")
