"""Point clouds: their files, and their voxels."""

from __future__ import annotations

import io
import numbers
import os
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fatops.datasets import _ply, _raw, _text

_ARRAY_NAMES = ("points", "xyz", "coords", "coordinates", "vertices", "positions")


def read_points(path: str | os.PathLike, columns: int | None = None) -> np.ndarray:
    """The points of a file, as float64 [n, 3]: float32 would round away a survey's centimetres.

    It reads .npy, .npz, .ply, text with a line for each point (.xyz, .txt, .csv, .pts), and the raw float32 .bin of
    KITTI and nuScenes. Other columns than x, y and z, and points that are not finite, are left out. An archive of
    several arrays must have just one that could be points, or name it `points`, `xyz`, `coords`, `coordinates`,
    `vertices` or `positions`.

    Args:
        columns: The number of values for each point of a .bin file, which is needed where its content does not show
            that. Every other format records its own.

    Raises:
        ValueError: Names the file, and why it cannot be used.
    """
    if columns is not None and not (isinstance(columns, numbers.Integral) and columns >= 3):
        raise ValueError(f"columns must be a whole number from 3 up, got {columns!r}")
    try:
        points = _load(Path(path), columns).astype(np.float64)
        points = points[np.isfinite(points).all(axis=1)]
        if len(points) == 0:
            raise ValueError("it holds no finite point")
    except (SyntaxError, tokenize.TokenError):
        raise ValueError(f"cannot read points from {os.fspath(path)}: its .npy header is damaged") from None
    # zipfile raises RuntimeError for encryption and for methods that it lacks.
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read points from {os.fspath(path)}: {cause}") from None
    return points


def voxelize(points: np.ndarray, size: float) -> np.ndarray:
    """The voxel of each of `points` [n, D], as int32 rows (0, floor(x / size), ...). Duplicates stay."""
    if not 0 < size < np.inf:
        raise ValueError(f"size must be positive and finite, got {size}")
    cells = np.floor(np.asarray(points, np.float64) / size)
    if cells.ndim != 2:
        raise ValueError(f"points must have shape [n, D], got {list(cells.shape)}")
    if not ((cells >= -(2**31)) & (cells < 2**31)).all():
        raise ValueError(f"points must be finite and within 2**31 voxels of the origin at size {size}")
    return np.pad(cells.astype(np.int32), [(0, 0), (1, 0)], "constant")


def _load(path: Path, columns: int | None) -> np.ndarray:
    """[n, 3]. It goes by content, because names often mislead; but raw values have nothing else to be known by."""
    content = path.read_bytes()
    if not content:
        raise ValueError("it is empty")
    if content.startswith(b"\x93NUMPY"):
        return _xyz(np.load(io.BytesIO(content), allow_pickle=False))
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return _xyz(_choose_array(archive))
    if _ply.is_ply(content):
        return _ply.read_vertices(content)
    is_text = _text.is_text(content)
    if path.suffix.lower() == ".bin" and not (is_text and content.isascii()):
        return _raw.read_rows(content, path.name, columns)[:, :3]
    if is_text:
        return _text.read_rows(content)
    raise ValueError("it is not a .npy, .npz, .ply or text file, and raw float32 values must be named .bin")


def _choose_array(archive: np.lib.npyio.NpzFile) -> np.ndarray:
    names = {name.lower(): name for name in archive.files}
    for name in _ARRAY_NAMES:
        if name in names:
            return np.asarray(archive[names[name]])
    if set("xyz") <= set(names):
        return np.stack([archive[names[axis]] for axis in "xyz"], axis=-1)
    arrays = [np.asarray(archive[name]) for name in archive.files]
    candidates = arrays if len(arrays) == 1 else [array for array in arrays if array.ndim >= 2 and array.shape[-1] >= 3]
    if len(candidates) != 1:
        raise ValueError(f"it is not clear which of its arrays {archive.files} holds them; name that one 'points'")
    return candidates[0]


def _xyz(array: np.ndarray) -> np.ndarray:
    if set("xyz") <= set(array.dtype.names or ()):
        array = np.stack([array[axis].ravel() for axis in "xyz"], axis=1)
    if array.dtype.kind not in "fiu":
        raise ValueError(f"the array must hold real numbers, got {array.dtype}")
    # A few rows of many columns are far likelier to be a transposed cloud than a few points.
    transposed = array.ndim >= 2 and 3 <= array.shape[-2] <= 16 < array.shape[-1]
    if array.ndim not in (2, 3) or array.shape[-1] < 3 or transposed:
        raise ValueError(f"the array must have shape [n, 3 or more], a row for each point, got {list(array.shape)}")
    return array[..., :3].reshape(-1, 3)
