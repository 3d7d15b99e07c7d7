"""The point clouds on which sparse convolution is timed."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from fatops import datasets
from fatops.bench.cases import SHARED, Cloud

DEFAULT_VOXEL = 0.05
_MOTORCYCLE_VOXEL = 0.01
# The plain form packs a batch index and three coordinates into 63 bits.
_MAX_COPIES = 256
_MAX_EXTENT = 250_000


def built_in_clouds(quick: bool) -> list[Cloud]:
    return [shell("small_shell")] if quick else [shell("shell"), motorcycle()]


def shell(name: str) -> Cloud:
    """The integer points between two spheres, in lexicographic order: a surface with many neighbours per voxel."""
    inner, outer = SHARED["shells"][name]
    squares = np.arange(-int(outer), int(outer) + 1, dtype=np.int32) ** 2
    distances = squares[:, None, None] + squares[:, None] + squares
    return Cloud(name, _batched(np.argwhere((distances >= inner**2) & (distances < outer**2)), 1))


def motorcycle() -> Cloud:
    try:
        return Cloud("motorcycle", _batched(_voxels(datasets.motorcycle_scan()[0], _MOTORCYCLE_VOXEL), 1))
    except ImportError:
        return Cloud("motorcycle", None, "the scan ships in scikit-image: pip install scikit-image")


def split_option(text: str) -> list[str]:
    """The parts of "FILE[:VOXEL[:COPIES]]"."""
    return [text] if Path(text).exists() else text.rsplit(":", 2)


def user_cloud(text: str, columns: int | None = None) -> Cloud:
    """The cloud that "FILE[:VOXEL[:COPIES]]" names. Raises ValueError if there is none."""
    path, *options = split_option(text)
    try:
        size = float(options[0]) if options else DEFAULT_VOXEL
        copies = int(options[1]) if len(options) > 1 else 1
    except ValueError:
        raise ValueError("expected FILE[:VOXEL[:COPIES]], such as scan.ply:0.02:8") from None
    if not 0 < size < math.inf or not 1 <= copies <= _MAX_COPIES:
        raise ValueError(f"VOXEL must be above 0, and COPIES between 1 and {_MAX_COPIES}")
    name = re.sub(r"[^\w.-]", "_", Path(path).stem) + (f"_x{copies}" if copies > 1 else "")
    return Cloud(name, _batched(_voxels(datasets.read_points(path, columns), size), copies))


def _voxels(points: np.ndarray, size: float) -> np.ndarray:
    """int64 [n, 3], each once, in order of first occurrence."""
    voxels = datasets.voxelize(points, size)[:, 1:].astype(np.int64)
    if (voxels.max(axis=0) - voxels.min(axis=0)).max() >= _MAX_EXTENT:
        raise ValueError(f"the cloud must span fewer than {_MAX_EXTENT} voxels along each axis; choose a larger VOXEL")
    return voxels[np.sort(np.unique(voxels, axis=0, return_index=True)[1])]


def _batched(voxels: np.ndarray, copies: int) -> np.ndarray:
    """`voxels` [n, 3], shifted so that none is negative, once under each of `copies` batch indices."""
    batches = np.repeat(np.arange(copies), len(voxels))
    return np.column_stack([batches, np.tile(voxels - voxels.min(axis=0), (copies, 1))]).astype(np.int32)
