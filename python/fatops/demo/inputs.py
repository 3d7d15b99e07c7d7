"""The photograph and the point cloud, brought to a size that the references check in seconds."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fatops import datasets

_SHORTEST_SIDE = 32
_LONGEST_SIDE = 768
_MOST_POINTS = 500_000
_VOXELS_ACROSS = 256
_MOST_VOXELS = 120_000
_HEIGHT_COLOURS = np.array([[0.2, 0.1, 0.5], [0.1, 0.6, 0.6], [0.95, 0.85, 0.2], [0.85, 0.25, 0.15]])


class Photo(NamedTuple):
    pixels: np.ndarray
    """float32 [H, W, 3] in 0 .. 1."""
    description: str
    credit: str


class Cloud(NamedTuple):
    voxels: np.ndarray
    """int32 [n, 4], a row for each point, with z up."""
    colours: np.ndarray
    """float32 [n, 3] in 0 .. 1."""
    eye: np.ndarray
    """Where to look from, in voxels."""
    description: str
    credit: str


def load_photo(path: str | None) -> Photo:
    pixels = datasets.motorcycle_photo() if path is None else datasets.read_image(path)
    height, width = pixels.shape[:2]
    description = f"{'motorcycle' if path is None else Path(path).name}, {width} x {height}"
    factor = -(-max(height, width) // _LONGEST_SIDE)
    if factor > 1:
        height, width = height // factor, width // factor
        pixels = pixels[: height * factor, : width * factor].reshape(height, factor, width, factor, 3).mean((1, 3))
        description += f", reduced to {width} x {height}"
    if min(height, width) < _SHORTEST_SIDE:
        raise ValueError(f"the image must be at least {_SHORTEST_SIDE} pixels each way, got {description}")
    return Photo(pixels, description, datasets.MOTORCYCLE_CREDIT if path is None else "")


def load_cloud(path: str | None, columns: int | None) -> Cloud:
    return _motorcycle_cloud() if path is None else _users_cloud(path, columns)


def _motorcycle_cloud() -> Cloud:
    points, colours = datasets.motorcycle_scan()
    size = 0.0125
    voxels = datasets.voxelize(points[:, [0, 2, 1]] * [1, 1, -1], size)
    # A little to the side of the camera, so that the depth shows.
    eye = np.array([-0.45, 0, 0.2]) / size
    description = f"motorcycle, {len(points):,} in voxels of {size * 1000:g} mm"
    return Cloud(voxels, colours, eye, description, datasets.MOTORCYCLE_CREDIT)


def _users_cloud(path: str, columns: int | None) -> Cloud:
    every = datasets.read_points(path, columns)
    points = every
    if len(points) > _MOST_POINTS:
        points = points[np.sort(np.random.RandomState(0).permutation(len(points))[:_MOST_POINTS])]
    # Scanners leave strays far away, which must not set the scale.
    low, high = np.sort(points, axis=0)[[len(points) // 100, -1 - len(points) // 100]]
    extent = float((high - low).max()) or 1.0
    points = points - (low + high) / 2
    points = points[(abs(points) <= 2 * extent).all(axis=1)]
    size = _voxel_size(points, extent)
    heights = np.clip(points[:, 2] / (high[2] - low[2] or 1) + 0.5, 0, 1)
    stops = np.linspace(0, 1, len(_HEIGHT_COLOURS))
    colours = np.stack([np.interp(heights, stops, ramp) for ramp in _HEIGHT_COLOURS.T], axis=1).astype(np.float32)
    eye = np.array([-2.0, -4.0, 2.5]) * max(extent / size, 8)
    used = f"{len(points):,}" + (f" of {len(every):,}" if len(points) < len(every) else "")
    description = f"{Path(path).name}, {used} in voxels of {size:.3g}, coloured by z"
    return Cloud(datasets.voxelize(points, size), colours, eye, description, "")


def _voxel_size(points: np.ndarray, extent: float) -> float:
    """Coarse enough for points to share voxels: otherwise few voxels would have a neighbour."""
    size = extent / _VOXELS_ACROSS
    while size < extent / 8:
        cells = datasets.voxelize(points, size)
        cells -= cells.min(0)
        if len(np.unique(np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1))) <= min(len(points) / 2, _MOST_VOXELS):
            break
        size *= 1.25
    return size
