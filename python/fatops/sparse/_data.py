"""Turning point clouds into batches. These work in forked and spawned `DataLoader` workers."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np
import torch

from fatops._arguments import as_float
from fatops._coordinates import CoordinateMap
from fatops.sparse._checks import as_numbers


def as_tensor(name: str, array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array or a PyTorch tensor, got {type(array).__name__}")
    try:
        # PyTorch refuses negative strides and swapped bytes, and warns about memory that is read-only.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except TypeError:
        raise TypeError(f"{name} must have a dtype that PyTorch has, got {array.dtype}") from None


def as_positions(name: str, array: Any) -> torch.Tensor:
    positions = as_tensor(name, array)
    if positions.ndim != 2 or positions.shape[1] == 0:
        raise ValueError(f"{name} must have shape [n, D], got {list(positions.shape)}")
    return positions if positions.is_floating_point() else as_numbers(name, positions)


def _can_hold(dtype: torch.dtype, value: int) -> bool:
    if dtype.is_floating_point or dtype == torch.bool:
        return dtype.is_floating_point
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


class Voxels(NamedTuple):
    """The voxels of a cloud, in the order of their first points."""

    coordinates: torch.Tensor
    """int32 [voxels, D]."""
    first_points: torch.Tensor
    """int64 [voxels]."""
    inverse: torch.Tensor
    """int64 [n]: each point's voxel."""

    def labels(self, labels: Any, on_conflict: int = -100) -> torch.Tensor:
        """The label that each voxel's points share, or `on_conflict`; as int64 if their dtype cannot hold that."""
        labels = as_tensor("labels", labels).to(self.inverse.device)
        number = as_float("the label for conflicts", on_conflict)
        if not labels.is_floating_point() and not (number.is_integer() and _can_hold(torch.int64, on_conflict)):
            raise ValueError(f"the label for conflicts must be an integer that fits int64, got {on_conflict}")
        if labels.shape[1:] == (1,):
            labels = labels[:, 0]
        if labels.shape != self.inverse.shape:
            shape = f"[{len(self.inverse)}], one for each point"
            raise ValueError(f"labels must have shape {shape}, got {list(labels.shape)}")
        # PyTorch has few operations on the wider unsigned types.
        values = labels if labels.is_floating_point() else labels.long()
        first = values[self.first_points]
        first.index_fill_(0, self.inverse[values != first[self.inverse]], on_conflict)
        return first.to(labels.dtype) if _can_hold(labels.dtype, on_conflict) else first


def quantize(points: Any, voxel_size: Any = 1) -> Voxels:
    """The distinct values of floor(points / voxel_size), for `points` [n, D] with no batch column."""
    positions = as_positions("points", points).detach()
    cells = CoordinateMap.of_points(torch.nn.functional.pad(positions, [1, 0]), 1, voxel_size)
    arrays = cells._arrays()
    return Voxels(arrays.coordinates[:, 1:].contiguous(), arrays.unique_index.clone(), arrays.inverse)


def batch_coordinates(clouds: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> torch.Tensor:
    """Joins clouds [n, D] into [total, 1 + D], each with its place in the list first. For int32 it rounds down."""
    if not isinstance(dtype, torch.dtype) or (dtype != torch.int32 and not dtype.is_floating_point):
        raise ValueError(f"dtype must be torch.int32 or a floating-point type of PyTorch, got {dtype!r}")
    if not isinstance(clouds, Iterable):
        raise TypeError(f"clouds must be a list of arrays [n, D], got {type(clouds).__name__}")
    if isinstance(clouds, (torch.Tensor, np.ndarray)) and clouds.ndim != 3:
        raise TypeError(f"clouds must be a list of arrays [n, D], got one array of shape {list(clouds.shape)}")
    items = [as_positions("each cloud", cloud) for cloud in clouds]
    dimensions = sorted({item.shape[1] for item in items})
    if len(dimensions) != 1:
        raise ValueError(f"clouds must be at least one array, all of one dimension, got dimensions {dimensions}")
    if dtype.is_floating_point and len(items) - 1 > 2 / torch.finfo(dtype).eps:
        raise ValueError(f"dtype must hold every batch index exactly, got {dtype} for {len(items)} clouds")
    target = items[0].device if device is None else device
    parts = []
    for number, item in enumerate(items):
        values = item if dtype.is_floating_point or item.dtype == torch.int32 else _round_down(item, number)
        parts.append(torch.nn.functional.pad(values.to(target, dtype), [1, 0], value=number))
    return torch.cat(parts)


def _round_down(cloud: torch.Tensor, number: int) -> torch.Tensor:
    cells = cloud.detach().double().floor()
    if not bool(((cells >= -(2**31)) & (cells < 2**31)).all()):
        raise ValueError(f"coordinates must be finite and fit int32, got a value that does not in cloud {number}")
    return cells
