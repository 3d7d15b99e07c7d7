"""The coordinate manager and its keys. Every array that it hands out is a copy, because projects write into them."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from fatops import sparse
from fatops._for_dropins import Family, Naming, Stride, as_int, as_ints, expect_kind, expect_name
from fatops.sparse import MapKey

from ._enums import RegionType
from .MinkowskiKernelGenerator import KernelGenerator

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "CoordsManager",
    "set_coordinate_map_type",
    "set_gpu_allocator",
    "set_memory_manager_backend",
]


def set_coordinate_map_type(coordinate_map_type: Any) -> None:
    """Maps are always on the device of their coordinates."""


def set_gpu_allocator(backend: Any) -> None:
    """Memory always comes from PyTorch's allocator."""


set_memory_manager_backend = set_gpu_allocator


class CoordinateMapKey:
    """`CoordinateMapKey(strides, name)`, or `CoordinateMapKey(1 + D)` for a key that an operation is to set."""

    def __init__(self, tensor_stride: Any, string_id: str = "") -> None:
        self.value: MapKey | None = None
        if hasattr(tensor_stride, "__len__"):
            self.set_key(tensor_stride, string_id)
        else:
            self._size = as_int("the coordinate size", tensor_stride, 2)

    @classmethod
    def of(cls, value: MapKey) -> CoordinateMapKey:
        key = object.__new__(cls)
        key.hold(value)
        return key

    def hold(self, value: MapKey) -> None:
        """Sets it to a key from a manager, which keeps that map alive."""
        self.value, self._size = value, 1 + len(value.tensor_stride)

    def set_key(self, tensor_stride: Any, string_id: str = "") -> None:
        stride = as_ints("tensor_stride", tensor_stride, len(tensor_stride), 0)
        self.hold(MapKey(tuple(stride), expect_name(string_id)))

    def is_key_set(self) -> bool:
        return self.value is not None

    def get_key(self) -> tuple[list[int], str]:
        return self.get_tensor_stride(), map_key(self).name

    def get_tensor_stride(self) -> list[int]:
        return list(map_key(self).tensor_stride)

    def get_coordinate_size(self) -> int:
        return self._size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        if self.value is None:
            return "coordinate map key: not set"
        return f"coordinate map key:{self.get_tensor_stride()}{':' if self.value.name else ''}{self.value.name}"


def map_key(key: CoordinateMapKey) -> MapKey:
    if not isinstance(key, CoordinateMapKey):
        raise TypeError(f"a key must be a CoordinateMapKey, got {type(key).__name__}")
    if key.value is None:
        raise ValueError("the coordinate map key must be set, got one that is not")
    return key.value


def target_of(coordinates: Any) -> Any:
    """A layer's second argument, or a function's output key, as `fatops.sparse` takes it."""
    return coordinates.value if isinstance(coordinates, CoordinateMapKey) else coordinates


class _FirstOfItsStride(Naming):
    """The original's rule: a new map is named "" if that is free, and a transposed layer lands there from anywhere."""

    def home(self, unnamed: Family, source: Family | None, stride: Stride) -> Family:
        return unnamed


class CoordsManager:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise DeprecationWarning("CoordsManager belongs to MinkowskiEngine 0.4: use CoordinateManager")


class CoordinateManager(sparse.CoordinateManager):
    _naming = _FirstOfItsStride()

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
    ) -> None:
        super().__init__(as_int("D", D, 1, 1023))
        self.D = self.dimension
        self.minkowski_algorithm = minkowski_algorithm

    def insert_and_map(
        self, coordinates: torch.Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[torch.Tensor, torch.Tensor]]:
        key = self.insert(coordinates, tensor_stride, string_id)
        return CoordinateMapKey.of(key), self.source_rows(key)

    def insert_field(self, coordinates: torch.Tensor, tensor_stride: Any = 1, string_id: str = "") -> CoordinateMapKey:
        return CoordinateMapKey.of(self._insert_field(coordinates, tensor_stride, expect_name(string_id)))

    def field_to_sparse_insert_and_map(
        self, field_map_key: CoordinateMapKey, sparse_tensor_stride: Any, sparse_tensor_string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[torch.Tensor, torch.Tensor]]:
        key = self.voxelized(map_key(field_map_key), sparse_tensor_stride, sparse_tensor_string_id)
        return CoordinateMapKey.of(key), self.source_rows(key)

    def field_to_sparse_keys(self, field_map_key: CoordinateMapKey) -> list[CoordinateMapKey]:
        """The maps onto which a field has been voxelised, or from which it has been sliced."""
        field = map_key(field_map_key)
        slots = [(key, self._slot("cells", field, key, False)) for key, _ in self._all_maps() if any(key.tensor_stride)]
        return [CoordinateMapKey.of(key) for key, (derived, entry) in slots if entry in derived]

    def exists_field_to_sparse(self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey) -> bool:
        return sparse_map_key in self.field_to_sparse_keys(field_map_key)

    def get_field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each cell's first point, and each point's cell."""
        links = self.cell_links(map_key(field_map_key), map_key(sparse_map_key))
        return links.firsts().targets[:, 0].long(), links.targets[:, 0].long()

    def get_unique_coordinate_map_key(self, tensor_stride: Any) -> tuple[list[int], str]:
        """A stride and a name that no map has."""
        return as_ints("tensor_stride", tensor_stride, self.dimension, 0), self._new_family("unique").name

    def stride(self, coordinate_map_key: Any, stride: Any, string_id: str = "") -> CoordinateMapKey:
        return CoordinateMapKey.of(self.strided(self._key(coordinate_map_key), stride, string_id))

    def size(self, coordinate_map_key: Any) -> int:
        return len(self._points(self._key(coordinate_map_key)))

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> torch.Tensor:
        return self.points(self._key(coords_key_or_tensor_strides))

    get_coordinate_field = get_coordinates

    def origin(self) -> CoordinateMapKey:
        return CoordinateMapKey.of(self.origins())

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return len(self[self.origins()])

    def origin_map(self, key: Any) -> tuple[torch.Tensor, list[torch.Tensor]]:
        return self.points(self.origins())[:, 0].long(), self.batch_rows(self._key(key))

    origin_field_map = origin_map

    def stride_map(self, in_key: Any, stride_key: Any) -> tuple[torch.Tensor, torch.Tensor]:
        cells = self.cell_links(self._key(in_key), self._key(stride_key)).targets[:, 0].long()
        rows = (cells >= 0).nonzero()[:, 0]
        return rows, cells[rows]

    def field_to_sparse_map(self, field_map_key: Any, sparse_map_key: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The sparse rows come first, unlike in `stride_map`."""
        points, cells = self.stride_map(field_map_key, sparse_map_key)
        return cells, points

    def union_map(self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey) -> list[torch.Tensor]:
        keys = [map_key(key) for key in in_keys]
        if not keys:
            raise ValueError("in_keys must hold at least one key, got none")
        expect_kind("out_key", out_key, CoordinateMapKey)
        union = self.union(keys)
        out_key.hold(union)
        parts = self[union].inverse.split([len(self[key]) for key in keys])
        return [torch.stack([torch.arange(len(rows), device=rows.device), rows]) for rows in parts]

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Any = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, torch.Tensor]:
        if set(as_ints("kernel_size", kernel_size, self.D)) == {1}:
            region_type = RegionType.HYPER_CUBE
        generator = KernelGenerator(kernel_size, stride, dilation, False, region_type, region_offset, dimension=self.D)
        window = generator.window()
        if is_pool and window.tiles:
            rows = self.stride_map(out_key, in_key)[::-1] if is_transpose else self.stride_map(in_key, out_key)
            return {0: torch.stack(rows).int()} if len(rows[0]) else {}
        inputs, outputs, counts = self.pairs(self._key(in_key), self._key(out_key), window, is_transpose).pair_lists()
        both = torch.stack([inputs, outputs], 1)
        return {offset: both[offset, :, :count].contiguous() for offset, count in enumerate(counts.tolist()) if count}

    get_kernel_map = kernel_map

    def interpolation_map_weight(
        self, key: CoordinateMapKey, samples: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return listed_corners(self.corner_links(samples, map_key(key), samples.dtype))

    def _get_coordinate_map_key(self, key_or_tensor_strides: Any) -> CoordinateMapKey:
        return CoordinateMapKey.of(self._held(self._key(key_or_tensor_strides)))

    def _key(self, key: Any) -> MapKey:
        """A tensor stride stands for the first map that has it."""
        if isinstance(key, CoordinateMapKey):
            return map_key(key)
        return MapKey(tuple(as_ints("a key or tensor stride", key, self.dimension, 0)))


def listed_corners(links: sparse.RowLinks) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The map's row, the point and the weight of each corner that is present."""
    assert links.weights is not None
    points, corners = (links.targets >= 0).nonzero().unbind(1)
    return links.targets[points, corners], points.int(), links.weights[points, corners]
