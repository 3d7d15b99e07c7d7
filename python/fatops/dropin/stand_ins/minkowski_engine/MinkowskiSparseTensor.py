"""The sparse tensor."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from fatops import sparse
from fatops._for_dropins import Rows, as_corner, dense_index, expect_kind, expect_one_manager

from .MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey
from .MinkowskiTensor import SparseTensorQuantizationMode, Tensor, manager_for, moved, reduction_of

__all__ = ["SparseTensor"]


class SparseTensor(Tensor, sparse.SparseTensor):
    quantization_mode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE
    coordinate_map_key = Tensor.coordinate_key

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        features, coordinates = moved(features, device), moved(coordinates, device)
        self.quantization_mode = quantization_mode
        if coordinates is None or coordinate_map_key is not None:
            self._attach(features, coordinates, coordinate_map_key, coordinate_manager)
        else:
            manager = manager_for(coordinates, coordinate_manager)
            if coordinates.dtype != torch.int32:
                warnings.warn(
                    f"coordinates of {coordinates.dtype} are rounded down and converted to int32", stacklevel=2
                )
            super().__init__(features, coordinates, tensor_stride, manager, reduction_of(quantization_mode))
            if quantization_mode == SparseTensorQuantizationMode.NO_QUANTIZATION:
                if len(self) < len(features):
                    repeats = len(features) - len(self)
                    raise ValueError(f"coordinates must be distinct with NO_QUANTIZATION, got {repeats} duplicates")
                self.features = features
        if requires_grad is not None:
            self.features.requires_grad_(requires_grad)

    @property
    def unique_index(self) -> torch.Tensor:
        return self.manager.source_rows(self.key)[0]

    @property
    def inverse_mapping(self) -> torch.Tensor:
        return self.manager.source_rows(self.key)[1]

    def slice(self, X: Any) -> Any:
        field: Any = super().slice(X)
        if isinstance(X, sparse.TensorField):
            return X.on(field.features, X.key)
        return field

    def cat_slice(self, X: Rows) -> Any:
        field = self.slice(X)
        own = X if isinstance(X, sparse.TensorField) else X.slice(X)  # type: ignore[attr-defined]
        return sparse.cat(field, own)

    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        return self.sample(query_coordinates)

    def dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        result = self.to_dense(shape, 0 if min_coordinate is None else min_coordinate, contract_stride)
        return (
            result,
            self._corner("min_coordinate", min_coordinate),
            torch.tensor(self.tensor_stride, dtype=torch.int32),
        )

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A `torch.sparse` tensor [B, X1 .. XD, C] that starts at `min_coords`, by default the least coordinates."""
        corner = self._corner("min_coords", min_coords)
        steps = [max(step, 1) if contract_coords else 1 for step in self.tensor_stride]
        shape = None
        if max_coords is not None:
            ends = zip(self._corner("max_coords", max_coords)[0].tolist(), corner[0].tolist(), steps)
            shape = [len(self.batch_rows()), 0, *((high - low) // step + 1 for high, low, step in ends)]
        index, sizes = dense_index(self.manager._points(self.key), shape, corner, steps)
        result = torch.sparse_coo_tensor(index.t(), self.features, [*sizes, self.shape[1]])
        return result, corner, torch.tensor(self.tensor_stride, dtype=torch.int32)

    def _corner(self, name: str, given: Any) -> torch.Tensor:
        """int32 [1, D]: `given`, or else the least coordinate on each axis."""
        if given is None and len(self):
            return self.manager._points(self.key)[:, 1:].amin(0, keepdim=True)
        device = given.device if isinstance(given, torch.Tensor) else None
        return torch.tensor([as_corner(name, 0 if given is None else given, self.D)], dtype=torch.int32, device=device)


Tensor.sparse_type = SparseTensor


def _get_coordinate_map_key(
    input: SparseTensor, coordinates: Any = None, tensor_stride: Any = 1, expand_coordinates: bool = False
) -> CoordinateMapKey:
    """For hand-written layers: the output key for a layer's second argument, or one that the operation is to set."""
    expect_kind("the input", input, SparseTensor)
    if coordinates is None or expand_coordinates:
        return CoordinateMapKey(1 + input.D)
    if isinstance(coordinates, CoordinateMapKey):
        return coordinates
    if isinstance(coordinates, torch.Tensor):
        return CoordinateMapKey.of(input.manager.insert(coordinates.to(input.device), tensor_stride))
    expect_kind("coordinates", coordinates, SparseTensor)
    expect_one_manager(input, coordinates)
    return coordinates.coordinate_key


def tensor_at(features: torch.Tensor, key: CoordinateMapKey, manager: CoordinateManager) -> SparseTensor:
    """For the autograd functions, which take a tensor in parts."""
    return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)


def features_of(result: Rows, key: CoordinateMapKey | None) -> torch.Tensor:
    """For the autograd functions, which report where their result lies by setting a key."""
    if key is not None and not key.is_key_set():
        key.hold(result.key)
    return result.features
