"""The field: features on points that need not lie on a grid."""

from __future__ import annotations

from typing import Any

import torch

from fatops._for_dropins import MAX_CORNER_AXES, as_int, as_numbers, expect_features, expect_points, is_differentiated
from fatops.sparse import MapKey, Window
from fatops.sparse import TensorField as _Field

from .MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey, map_key
from .MinkowskiTensor import SparseTensorQuantizationMode, Tensor, manager_for, moved, reduction_of

__all__ = ["TensorField"]


def create_splat_coordinates(coordinates: torch.Tensor) -> torch.Tensor:
    """int32 [n * 2 ** D, 1 + D]: the integer corners around each point, with duplicates."""
    dimension = as_int("the dimension", expect_points("coordinates", coordinates), 1, MAX_CORNER_AXES)
    corners = [[0, *offset] for offset in Window(dimension, 2).offsets]
    cells = coordinates.detach().double().floor().int()
    return (cells[:, None] + cells.new_tensor(corners)).flatten(0, 1)


class TensorField(Tensor, _Field):
    quantization_mode = SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE
    coordinate_field_map_key = Tensor.coordinate_key

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        features, coordinates = moved(features, device), moved(coordinates, device)
        self.quantization_mode = quantization_mode
        if coordinates is None or coordinate_field_map_key is not None:
            self._attach(features, coordinates, coordinate_field_map_key, coordinate_manager)
        else:
            self.manager = manager_for(coordinates, coordinate_manager)
            expect_features(features, len(coordinates), coordinates.device)
            points = coordinates if coordinates.is_floating_point() else as_numbers("coordinates", coordinates)
            self.features, self.key = features, self.manager._insert_field(points.float(), tensor_stride)
        if requires_grad is not None:
            self.features.requires_grad_(requires_grad)

    @property
    def coordinates(self) -> torch.Tensor:
        points = self.manager._points(self.key)
        # A copy that is kept would carry the derivatives of the mode in which it was first asked for.
        return self._get_coordinates() if self._C is None and is_differentiated(points) else super().coordinates

    C = coordinates

    def _get_coordinates(self) -> torch.Tensor:
        """A field that was sliced from a sparse tensor keeps exact integers underneath."""
        return self.manager._points(self.key).to(torch.float32, copy=True)

    _get_coordinate_field = _get_coordinates

    def on(self, features: torch.Tensor, key: MapKey) -> TensorField:
        result = super().on(features, key)
        result.quantization_mode = self.quantization_mode
        return result

    def sparse(
        self,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: SparseTensorQuantizationMode | None = None,
    ) -> Any:
        reduction = reduction_of(self.quantization_mode if quantization_mode is None else quantization_mode)
        return self.voxelize(
            tensor_stride, reduction, None if coordinate_map_key is None else map_key(coordinate_map_key)
        )

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """The row of each point's cell, or -1."""
        return self.manager.cell_links(self.key, map_key(sparse_tensor_map_key)).targets[:, 0].long()


Tensor.field_type = TensorField
