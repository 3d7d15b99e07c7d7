"""The voxelisation of LiDAR detectors: a bounded grid, with cells given as (z, y, x). It has no gradient."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from fatops._arguments import as_int
from fatops._backends.tensor_checks import expect_floats
from fatops._coordinates import CoordinateMap
from fatops._ops.reduce_rows import GROUP_LINKS

_MAX_CELLS = 2**24  # Along an axis. fp32 counts no further.


class PaddedVoxels(NamedTuple):
    """Voxels with their points, in the order of their first points."""

    points: torch.Tensor
    """[voxels, max_points, C]: each voxel's first points, and then zeros."""
    cells: torch.Tensor
    """int32 [voxels, 3]: (z, y, x)."""
    counts: torch.Tensor
    """int32 [voxels]: the points that each holds."""
    voxel_of_point: torch.Tensor
    """int64 [n]: -1 if the point's cell is outside the grid or beyond `max_voxels`."""


def _as_floats(name: str, values: Any, count: int) -> np.ndarray:
    try:
        array = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, np.float32)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be {count} numbers, got {values!r}") from None
    if array.shape != (count,) or not np.isfinite(array).all():
        raise ValueError(f"{name} must be {count} finite numbers, got {values!r}")
    return array


def _grid(voxel_size: Any, point_range: Any) -> np.ndarray:
    """float32 [3, 3]: the low corner, the voxel's size, and the number of cells."""
    size, bounds = _as_floats("voxel_size", voxel_size, 3), _as_floats("point_range", point_range, 6)
    if size.min() <= 0:
        raise ValueError(f"voxel_size must be above 0, got {voxel_size!r}")
    spans = ((bounds[3:] - bounds[:3]) / size).tolist()
    if not all(0.5 <= span <= _MAX_CELLS for span in spans):
        raise ValueError(
            f"point_range must be three minima and three maxima that span from 1 to {_MAX_CELLS} voxels, "
            f"got {point_range!r} for a voxel_size of {voxel_size!r}"
        )
    return np.array([bounds[:3], size, [math.floor(span + 0.5) for span in spans]], np.float32)


def voxel_grid_size(voxel_size: Any, point_range: Any) -> tuple[int, ...]:
    """The cells along x, y and z: round((max - min) / size) in fp32. `point_range` is the minima, then the maxima."""
    return tuple(int(cells) for cells in _grid(voxel_size, point_range)[2])


def _locate(points: torch.Tensor, voxel_size: Any, point_range: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Each point's cell as (x, y, z) in fp32, and whether it is in the grid."""
    expect_floats("points", points, 2, "[n, 3 or more]")
    if points.shape[1] < 3:
        raise ValueError(f"points must have shape [n, 3 or more], got {list(points.shape)}")
    low, size, extent = torch.from_numpy(_grid(voxel_size, point_range)).to(points.device).unbind()
    cells = (points.detach()[:, :3].float() - low).div_(size).floor_()
    return cells, ((cells >= 0) & (cells < extent)).all(1)


def voxel_cells(points: torch.Tensor, voxel_size: Any, point_range: Any) -> torch.Tensor:
    """int32 [n, 3]: floor((point - min) / size) in fp32, as (z, y, x), or (-1, -1, -1) outside the grid.

    `points` is [n, 3 or more], with x, y and z first.
    """
    cells, is_inside = _locate(points, voxel_size, point_range)
    return cells.masked_fill_(~is_inside[:, None], -1).int().flip(1)


def hard_voxelize(
    points: torch.Tensor, voxel_size: Any, point_range: Any, max_points: int, max_voxels: int
) -> PaddedVoxels:
    """The first `max_voxels` of the `voxel_cells` that hold points, each with its first `max_points` points.

    The result is the same on every device. It waits for the GPU to learn the number of voxels.
    """
    max_points, max_voxels = as_int("max_points", max_points, 1), as_int("max_voxels", max_voxels, 0)
    cells, is_inside = _locate(points, voxel_size, point_range)
    coordinates = torch.nn.functional.pad(cells.masked_fill_(~is_inside[:, None], 0).int(), [1, 0])
    arrays = CoordinateMap._of(coordinates, (1, 1, 1), keep=is_inside)._arrays()
    voxels = min(len(arrays.coordinates), max_voxels)
    voxel_of_point = arrays.inverse.masked_fill(arrays.inverse >= voxels, -1)

    starts, entries = GROUP_LINKS(voxel_of_point.int()[:, None], voxels)
    counts = starts.diff().clamp_(max=max_points)
    slots = torch.arange(max_points, device=points.device)
    is_padding = slots >= counts[:, None]
    members = entries.index_select(0, (starts[:-1, None] + slots).masked_fill_(is_padding, 0).flatten())
    gathered = points.detach().index_select(0, members).view(voxels, max_points, points.shape[1])
    padded = gathered.masked_fill_(is_padding[..., None], 0)
    return PaddedVoxels(padded, arrays.coordinates[:voxels, 1:].flip(1), counts, voxel_of_point)
