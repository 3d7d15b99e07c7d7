"""One point for each voxel."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
import torch

from fatops import sparse
from fatops._for_dropins import as_float, as_positions


def _divided(points: Any, size: Any) -> Any:
    """By the points' own library, whose choice of precision decides the voxel of a point near a border."""
    is_list = hasattr(size, "__len__") and getattr(size, "ndim", 1) > 0
    sizes = [as_float("quantization_size", item) for item in (size if is_list else [size])]
    if (is_list and len(sizes) != points.shape[1]) or not all(0 < item < math.inf for item in sizes):
        raise ValueError(f"quantization_size must be one positive, finite number or {points.shape[1]}, got {size!r}")
    if not is_list:
        return points if sizes == [1] else points / (sizes[0] if isinstance(size, torch.Tensor) else size)
    if isinstance(points, torch.Tensor):
        return points / torch.tensor(sizes, device=points.device)
    return points / np.asarray(size.cpu() if isinstance(size, torch.Tensor) else size)


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """As in the original, NumPy coordinates give NumPy coordinates and maps only if there are labels."""
    points = as_positions("coordinates", coordinates)
    if features is not None and (not hasattr(features, "__len__") or getattr(features, "ndim", 1) == 0):
        raise TypeError(f"features must be an array with a row for each coordinate, got {features!r}")
    if features is not None and len(features) != len(points):
        raise ValueError(f"features must have a row for each of {len(points)} coordinates, got {len(features)}")
    if quantization_size is not None:
        points = as_positions("coordinates", _divided(coordinates, quantization_size))
    if torch.device(device).type != "cpu":
        points = points.to(device)
    voxels = sparse.quantize(points)

    def returned(tensor: torch.Tensor) -> Any:
        return tensor.cpu().numpy() if labels is not None and isinstance(coordinates, np.ndarray) else tensor

    results = []
    if not return_maps_only:
        results.append(returned(voxels.coordinates))
        if isinstance(features, torch.Tensor):
            results.append(features[voxels.first_points.to(features.device)])
        elif features is not None:
            results.append(np.asarray(features)[voxels.first_points.cpu().numpy()])
        if labels is not None:
            results.append(returned(voxels.labels(labels, ignore_label)))
    if return_index or return_maps_only:
        results.append(returned(voxels.first_points))
    if return_inverse:
        results.append(returned(voxels.inverse))
    return results[0] if len(results) == 1 else tuple(results)


def unique_coordinate_map(coordinates: torch.Tensor, tensor_stride: Any = 1) -> tuple[torch.Tensor, torch.Tensor]:
    voxels = sparse.quantize(coordinates)
    return voxels.first_points, voxels.inverse


def quantize(coords: Any) -> list[Any]:
    """The first row of each distinct coordinate, and the inverse of that, in the library of `coords`."""
    return _like(coords, sparse.quantize(as_positions("coords", coords).int())[1:])


def quantize_label(coords: Any, labels: Any, ignore_label: int) -> list[Any]:
    """The same, and each voxel's label."""
    voxels = sparse.quantize(coords)
    return _like(coords, [*voxels[1:], voxels.labels(labels, ignore_label)])


def _like(coords: Any, results: Any) -> list[Any]:
    return [result.numpy() if isinstance(coords, np.ndarray) else result for result in results]


def _columns(arr: Any) -> np.ndarray:
    """In 64 bits, so that differences of int32 cannot wrap round."""
    values = np.asarray(arr)
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise ValueError(f"arr must be real numbers of shape [n, D], got {values.dtype} of {list(values.shape)}")
    if values.dtype.kind != "f":
        return values.T if values.dtype == np.uint64 else values.T.astype(np.int64)
    strays = values[~(np.abs(values.astype(np.float64)) < 2.0**63)]
    if len(strays):
        raise ValueError(f"arr must be finite and fit int64, got {strays[0]}")
    return values.T.astype(np.float64)


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The 64-bit Fowler-Noll-Vo hash of each row, taking a column at a time."""
    hashes = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    for column in _columns(arr).astype(np.int64).view(np.uint64):
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Each row's row-major index in the box that bounds them all."""
    columns = _columns(arr)
    indices = np.zeros(len(arr), np.uint64)
    if len(indices) == 0:
        return indices
    offsets = (columns - columns.min(1, keepdims=True)).astype(np.uint64)
    extents = [int(column.max()) + 1 for column in offsets]
    if functools.reduce(operator.mul, extents, 1) > 2**64:
        raise ValueError(f"arr must lie in a box of at most 2^64 cells, got extents {extents}")
    for column, extent in zip(offsets, extents):
        indices = indices * np.uint64(extent % 2**64) + column
    return indices
