"""Raw float32 scans, as KITTI and nuScenes store them. Such a file does not record how many columns it has."""

from __future__ import annotations

from typing import Callable

import numpy as np

_USUAL_COLUMNS = (3, 4, 5, 6)  # Bare points, KITTI, nuScenes, and points with colours.
_HOW_TO_SAY = "give their number with --columns (in Python, columns=)"

# What intensities, ring numbers and colours are, and a scan's y coordinate rarely is.
_TRAITS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda values: values >= 0,
    lambda values: (values >= 0) & (values <= 1),
    lambda values: values == np.rint(values),
)


def read_rows(content: bytes, name: str, columns: int | None) -> np.ndarray:
    """float32 [n, columns]. A ValueError gives the cause of a refusal."""
    values = np.frombuffer(content, "<f4", len(content) // 4)
    with np.errstate(invalid="ignore"):  # NaN stands for a missing return.
        columns = columns or _count_columns(values, name)
        if len(content) % (4 * columns):
            raise ValueError(f"its {len(content):,} bytes are not whole rows of {columns} float32 columns")
        rows = values.reshape(-1, columns)
        if not _are_float32(rows[:, :3]):
            raise ValueError("its values must be little-endian float32, but look like another type")
    return rows


def _count_columns(values: np.ndarray, name: str) -> int:
    """The size alone seldom tells: nuScenes stores whole turns of 32 beams, which divide into rows of 4 too."""
    if not _are_float32(values):
        raise ValueError(f"its values must be little-endian float32. If only x, y and z are, {_HOW_TO_SAY}")
    possible = [count for count in _USUAL_COLUMNS if len(values) % count == 0]
    shown = [count for count in _USUAL_COLUMNS[1:] if _has_attribute_columns(values, count)]
    # In a tiny file several may show by chance. One that shows alone and does not divide means a file cut short.
    likely = [count for count in shown if count in possible] or shown
    if len(likely) == 1:
        return likely[0]
    if name.lower().endswith(".pcd.bin"):  # As nuScenes names its sweeps.
        return 5
    if len(possible) == 1:
        return possible[0]
    if not possible:
        raise ValueError(f"its {len(values):,} values are not whole rows of 3 to 6 columns; {_HOW_TO_SAY}")
    choices = " or ".join(map(str, possible))
    raise ValueError(f"the number of columns is ambiguous: its {len(values):,} values fit {choices}; {_HOW_TO_SAY}")


def _has_attribute_columns(values: np.ndarray, count: int) -> bool:
    """With a wrong count, y coordinates land in the columns after the third, so nothing can tell those from y."""
    rows = values[: len(values) // count * count].reshape(-1, count)
    y, attributes = (part[np.isfinite(part)] for part in (rows[:, 1], rows[:, 3:]))
    return any(trait(attributes).all() and not trait(y).all() for trait in _TRAITS)


def _are_float32(values: np.ndarray) -> bool:
    """Read as float32, integers come out denormal, and half of a float64 or a swapped word has any exponent."""
    sizes = np.abs(values[np.isfinite(values)])
    return bool(np.count_nonzero((sizes > 1e12) | ((sizes > 0) & (sizes < 1e-30))) <= len(sizes) / 20)
