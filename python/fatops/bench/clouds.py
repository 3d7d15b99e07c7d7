"""The point clouds on which sparse convolution is timed."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Sequence

import numpy as np

from fatops import datasets
from fatops.bench.cases import SHARED, Cloud

DEFAULT_VOXEL = 0.05
_MOTORCYCLE_VOXEL = 0.01
# The reference implementation packs a batch index and three coordinates into 63 bits.
_MAX_COPIES = 256
_MAX_EXTENT = 250_000


def built_in_clouds(quick: bool, networks: bool = False) -> list[Cloud]:
    if quick:
        return [shell("small_shell")]
    return [motorcycle()] if networks else [shell("shell"), motorcycle()]


def shell(name: str) -> Cloud:
    """The integer points between two spheres, in lexicographic order: a surface with many neighbours per voxel."""
    inner, outer = SHARED["shells"][name]
    squares = np.arange(-int(outer), int(outer) + 1, dtype=np.int32) ** 2
    distances = squares[:, None, None] + squares[:, None] + squares
    voxels = np.argwhere((distances >= inner**2) & (distances < outer**2))
    return Cloud(name, _batched([voxels]), scans=[voxels * DEFAULT_VOXEL])


def motorcycle() -> Cloud:
    try:
        points = datasets.motorcycle_scan()[0]
    except ImportError:
        return Cloud("motorcycle", None, "the scan ships in scikit-image: pip install scikit-image")
    return Cloud("motorcycle", _batched([_voxels(points, _MOTORCYCLE_VOXEL)]), scans=[points])


def split_option(text: str) -> list[str]:
    """The parts of "FILE[:VOXEL[:COPIES]]"."""
    return [text] if Path(text).exists() else text.rsplit(":", 2)


def user_cloud(text: str, columns: int | None = None, turned: bool = False) -> Cloud:
    """The cloud that "FILE[:VOXEL[:COPIES]]" names. Raises ValueError if there is none.

    If `turned`, each copy is turned about the z axis by its own angle, since equal copies are easier than a real batch.
    """
    path, *options = split_option(text)
    try:
        size = float(options[0]) if options else DEFAULT_VOXEL
        copies = int(options[1]) if len(options) > 1 else 1
    except ValueError:
        raise ValueError("expected FILE[:VOXEL[:COPIES]], such as scan.ply:0.02:8") from None
    if not 0 < size < math.inf or not 1 <= copies <= _MAX_COPIES:
        raise ValueError(f"VOXEL must be above 0, and COPIES between 1 and {_MAX_COPIES}")
    name = re.sub(r"[^\w.-]", "_", Path(path).stem) + (f"_x{copies}" if copies > 1 else "")
    points = datasets.read_points(path, columns)
    if not turned:
        return Cloud(name, _batched([_voxels(points, size)] * copies), scans=[points] * copies)
    # A quarter turn would only rename the axes.
    scans = [_turned(points, math.pi / 2 * copy / copies) for copy in range(copies)]
    return Cloud(name, _batched([_voxels(scan, size) for scan in scans]), scans=scans)


def _turned(points: np.ndarray, angle: float) -> np.ndarray:
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], points.dtype)


def _voxels(points: np.ndarray, size: float) -> np.ndarray:
    """int64 [n, 3], each once, in order of first occurrence."""
    voxels = datasets.voxelize(points, size)[:, 1:].astype(np.int64)
    if (voxels.max(axis=0) - voxels.min(axis=0)).max() >= _MAX_EXTENT:
        raise ValueError(f"the cloud must span fewer than {_MAX_EXTENT} voxels along each axis; choose a larger VOXEL")
    return voxels[np.sort(np.unique(voxels, axis=0, return_index=True)[1])]


def _batched(items: Sequence[np.ndarray]) -> np.ndarray:
    """Each item's voxels [n, 3] under its batch index, shifted so that none is negative."""
    batches = np.repeat(np.arange(len(items)), [len(voxels) for voxels in items])
    return np.column_stack([batches, np.concatenate([voxels - voxels.min(axis=0) for voxels in items])]).astype(
        np.int32
    )
