"""The members that the original's sparse tensors and fields share, and the choice of a new tensor's manager."""

from __future__ import annotations

import enum
from typing import Any

import torch

from fatops._for_dropins import (
    CachedTensors,
    Rows,
    Self,
    as_int,
    expect_features,
    expect_points,
    expect_same_rows,
    is_compiling,
)

from .MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey, map_key

__all__ = [
    "SparseTensorOperationMode",
    "SparseTensorQuantizationMode",
    "clear_global_coordinate_manager",
    "global_coordinate_manager",
    "set_global_coordinate_manager",
    "set_sparse_tensor_operation_mode",
    "sparse_tensor_operation_mode",
]


class SparseTensorOperationMode(enum.Enum):
    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class SparseTensorQuantizationMode(enum.Enum):
    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


_REDUCTIONS = {
    SparseTensorQuantizationMode.RANDOM_SUBSAMPLE: "first",
    SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE: "mean",
    SparseTensorQuantizationMode.UNWEIGHTED_SUM: "sum",
    SparseTensorQuantizationMode.NO_QUANTIZATION: "first",
    SparseTensorQuantizationMode.MAX_POOL: "max",
}

COORDINATE_MANAGER_DIFFERENT_ERROR = "the tensors must have one coordinate manager"
COORDINATE_KEY_DIFFERENT_ERROR = "the tensors must have one coordinate map key"

_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared_manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _mode
    if not isinstance(operation_mode, SparseTensorOperationMode):
        raise TypeError(f"operation_mode must be a SparseTensorOperationMode, got {operation_mode!r}")
    _mode = operation_mode


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _shared_manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _shared_manager
    _shared_manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def reduction_of(mode: SparseTensorQuantizationMode) -> str:
    if not isinstance(mode, SparseTensorQuantizationMode) or mode not in _REDUCTIONS:
        raise ValueError(f"quantization_mode must be one of {[known.name for known in _REDUCTIONS]}, got {mode!r}")
    return _REDUCTIONS[mode]


def manager_for(coordinates: torch.Tensor, given: CoordinateManager | None) -> CoordinateManager:
    dimension = expect_points("coordinates", coordinates)
    if given is not None:
        return _checked(given)
    if _mode == SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dimension)
    manager = _shared_manager or CoordinateManager(dimension)
    set_global_coordinate_manager(manager)
    return manager


def moved(value: Any, device: Any) -> Any:
    return value.to(device) if device is not None and isinstance(value, torch.Tensor) else value


def _checked(manager: Any) -> CoordinateManager:
    if not isinstance(manager, CoordinateManager):
        raise TypeError(f"coordinate_manager must be a CoordinateManager, got {type(manager).__name__}")
    return manager


class Tensor(Rows):
    _C: torch.Tensor | None = None
    _copied: CachedTensors | None = None

    def _attach(self, features: torch.Tensor, coordinates: Any, key: Any, manager: Any) -> None:
        """Puts the features on rows that exist."""
        if (coordinates is None) == (key is None):
            raise ValueError(f"either coordinates or a key must be given, got {'neither' if key is None else 'both'}")
        self.manager = _checked(manager)
        self.key = self.manager._held(map_key(key))
        expect_features(features, self.manager._points(self.key).shape[0], self.manager.device)
        self.features = features

    @property
    def F(self) -> torch.Tensor:
        return self.features

    @F.setter
    def F(self, features: torch.Tensor) -> None:
        self.features = features

    _F = F

    @property
    def coordinates(self) -> torch.Tensor:
        """This tensor's own copy, so that writing to it cannot damage the map."""
        if self._copied is not None:
            self._copied.get()  # Waits for the stream that made it.
        if self._C is not None:
            return self._C
        return self._get_coordinates() if is_compiling() else CachedTensors.complete(self._keep_coordinates)

    C = coordinates

    def _get_coordinates(self) -> torch.Tensor:
        return self.manager.points(self.key)

    def _keep_coordinates(self) -> torch.Tensor:
        coordinates = self._get_coordinates()
        if not CachedTensors.is_capturing(coordinates):
            self._C, self._copied = coordinates, CachedTensors((coordinates,))
        return coordinates

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_copied": None}

    @property
    def D(self) -> int:
        return self.manager.dimension

    _D = D

    @property
    def coordinate_manager(self) -> Any:
        return self.manager

    _manager = coordinate_manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return CoordinateMapKey.of(self.key)

    @property
    def requires_grad(self) -> bool:
        return self.features.requires_grad

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        self.features.requires_grad_(requires_grad)
        return self

    def size(self, *axis: int) -> Any:
        return self._array.size(*axis)

    def get_device(self) -> int:
        return self._array.get_device()

    def half(self: Self) -> Self:
        self.features = self.features.half()
        return self

    def float(self: Self) -> Self:
        self.features = self.features.float()
        return self

    def double(self: Self) -> Self:
        self.features = self.features.double()
        return self

    def detach(self: Self) -> Self:
        self.features = self.features.detach()
        return self

    @property
    def decomposition_permutations(self) -> list[torch.Tensor]:
        return self.batch_rows()

    _batchwise_row_indices = _sorted_batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        return [self.coordinates[rows, 1:] for rows in self.batch_rows()]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return [self.features.index_select(0, rows) for rows in self.batch_rows()]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        return self.coordinates[self._rows_at(batch_index), 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        return self.features.index_select(0, self._rows_at(batch_index))

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _is_same_key(self, other: Rows) -> None:
        expect_same_rows(self, other)

    __idiv__ = Rows.__itruediv__
    __power__ = Rows.__pow__

    def _rows_at(self, batch_index: int) -> torch.Tensor:
        rows, batch_index = self.batch_rows(), as_int("batch_index", batch_index)
        if not -len(rows) <= batch_index < len(rows):
            raise IndexError(f"batch_index must be below the batch's {len(rows)} items, got {batch_index}")
        return rows[batch_index]
