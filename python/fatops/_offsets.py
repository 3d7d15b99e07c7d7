"""The offsets of a sparse kernel, and where they lead on a grid."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Sequence

from fatops._arguments import as_int, as_ints

MAX_DIMENSION = 1023
_MAX_VOLUME = 2**20
# A displacement this long leaves int32 from every point, and so does any longer one.
_FAR = 2**32


def kernel_offsets(kernel_size: Any, dimension: int, region: str = "cube") -> list[list[int]]:
    """The offsets `[K][dimension]` of a kernel, in the order of its weights.

    In a "cube" the first axis varies fastest; an odd size is centred and an even one starts at 0. A "cross", whose
    sizes are odd, has the centre and then, axis by axis, 1 .. r and -r .. -1.
    """
    sizes = as_ints("kernel_size", kernel_size, as_int("dimension", dimension, 1, MAX_DIMENSION), 1, _MAX_VOLUME)
    if region == "cube":
        volume = 1
        for size in sizes:
            volume *= size
        if volume > _MAX_VOLUME:
            raise ValueError(f"kernel_size must give at most {_MAX_VOLUME} offsets, got {sizes}")
        axes = [range(-(size // 2), size // 2 + 1) if size % 2 else range(size) for size in reversed(sizes)]
        return [list(reversed(offset)) for offset in itertools.product(*axes)]
    if region != "cross":
        raise ValueError(f"region must be 'cube' or 'cross', got {region!r}")
    if any(size % 2 == 0 for size in sizes):
        raise ValueError(f"kernel_size must be odd for a cross, got {sizes}")
    if 1 + sum(sizes) - dimension > _MAX_VOLUME:
        raise ValueError(f"kernel_size must give at most {_MAX_VOLUME} offsets, got {sizes}")
    offsets = [[0] * dimension]
    for axis, size in enumerate(sizes):
        for step in (*range(1, size // 2 + 1), *range(-(size // 2), 0)):
            offsets.append([step if other == axis else 0 for other in range(dimension)])
    return offsets


def as_offsets(offsets: Any, dimension: int) -> list[list[int]]:
    rows = offsets.tolist() if hasattr(offsets, "tolist") else offsets
    if not isinstance(rows, (list, tuple)) or not rows or not all(isinstance(row, (list, tuple)) for row in rows):
        raise ValueError(f"offsets must have shape [K, {dimension}] with K at least 1, got {offsets!r}")
    return [as_ints("each row of offsets", row, dimension) for row in rows]


class Displacements:
    """A kernel's offsets on one grid, in the form that the native module takes."""

    stride: tuple[int, ...] = ()
    """Between levels that count their own cells: coarse cell u lies at u * stride on the fine grid."""

    def __init__(self, offsets: Sequence[Sequence[int]], dilation: Sequence[int], tensor_stride: Sequence[int]) -> None:
        steps = [step * stride for step, stride in zip(dilation, tensor_stride)]
        self.rows = [[value * step for value, step in zip(offset, steps)] for offset in offsets]
        if max(steps) > 2**31:
            self.rows = [[max(-_FAR, min(value, _FAR)) for value in row] for row in self.rows]
        self.flat = tuple(value for row in self.rows for value in row)

    def __setstate__(self, state: dict[str, Any]) -> None:
        ones = [1] * len(state["rows"][0])
        Displacements.__init__(self, state["rows"], ones, ones)
        self.stride = state.get("stride", ())


def displacements_of(kernel_size: Any, dilation: Any, offsets: Any, tensor_stride: Sequence[int]) -> Displacements:
    if offsets is None and type(kernel_size) is int and type(dilation) is int:
        return _even_displacements(kernel_size, dilation, tuple(tensor_stride))
    dimension = len(tensor_stride)
    steps = tuple(as_ints("dilation", dilation, dimension, 1))
    if offsets is not None:
        return Displacements(as_offsets(offsets, dimension), steps, tensor_stride)
    return cube_displacements(
        tuple(as_ints("kernel_size", kernel_size, dimension, 1, _MAX_VOLUME)), steps, tuple(tensor_stride)
    )


@functools.lru_cache(maxsize=256)
def _even_displacements(size: int, dilation: int, tensor_stride: tuple[int, ...]) -> Displacements:
    return displacements_of([size] * len(tensor_stride), dilation, None, tensor_stride)


@functools.lru_cache(maxsize=256)
def cube_displacements(
    sizes: tuple[int, ...], dilation: tuple[int, ...], tensor_stride: tuple[int, ...]
) -> Displacements:
    """Listing 27 offsets takes longer than a GPU takes to find a scan's neighbours."""
    return Displacements(kernel_offsets(sizes, len(sizes)), dilation, tensor_stride)
