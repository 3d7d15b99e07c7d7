"""Between rows and dense arrays."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from fatops._arguments import as_int, as_ints
from fatops.sparse._checks import expect_tensor


def as_corner(name: str, value: Any, dimension: int) -> list[int]:
    """A position, from one integer or from D of them in any shape."""
    if hasattr(value, "flatten"):
        value = value.flatten().tolist()
        value = value[0] if len(value) == 1 else value
    return as_ints(name, value, dimension)


def dense_index(coordinates: torch.Tensor, shape: Any, origin: Any, steps: list[int]) -> tuple[torch.Tensor, list[int]]:
    """Each row's index in a dense array, and that array's sizes, both without the channel axis."""
    dimension = len(steps)
    corner = as_corner("the origin", origin, dimension)
    shift, divisor = torch.tensor([[0, *corner], [1, *steps]], device=coordinates.device)
    index = torch.div(coordinates - shift, divisor, rounding_mode="floor")
    sizes = [0] * (1 + dimension)
    if len(index):
        lowest, sizes = torch.stack([index.amin(0), index.amax(0) + 1]).tolist()
        if min(lowest) < 0:
            least = coordinates.amin(0).tolist()
            raise ValueError(f"coordinates must not be below the origin {[0, *corner]}, got a minimum of {least}")
    if shape is not None:
        if not hasattr(shape, "__len__") or len(shape) != 2 + dimension:
            raise ValueError(f"shape must be [B, C] and {dimension} more sizes, got {shape!r}")
        wanted = [as_int("shape", size, 0) for size in (shape[0], *shape[2:])]
        if any(size < needed for size, needed in zip(wanted, sizes)):
            least = [sizes[0], shape[1], *sizes[1:]]
            raise ValueError(f"shape must be at least {least} to hold every row, got {list(shape)}")
        sizes = wanted
    return index, sizes


def to_dense(
    features: torch.Tensor, coordinates: torch.Tensor, shape: Any, origin: Any, steps: list[int]
) -> torch.Tensor:
    index, sizes = dense_index(coordinates, shape, origin, steps)
    extents = [sizes[0], features.shape[1], *sizes[1:]]
    expect_addressable(extents)
    dense = features.new_zeros(extents)
    batch, *position = index.unbind(1)
    where: Any = (batch, slice(None), *position)
    dense[where] = features
    return dense


def expect_dense(dense: Any) -> None:
    expect_tensor("a dense tensor", dense)
    if dense.ndim < 3:
        raise ValueError(
            f"a dense tensor must have a batch, a channel and a spatial axis, got shape {list(dense.shape)}"
        )


def dense_rows(dense: torch.Tensor, keep_zeros: bool, channel_axis: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """The features and int32 coordinates of the sites of `dense` [B, C, X1 .. XD], in row-major order."""
    expect_dense(dense)
    dense = dense.movedim(channel_axis, -1)
    if keep_zeros:
        return dense.flatten(0, -2), grid_coordinates(dense.shape[:-1], dense.device)
    sites = (dense != 0).any(-1).nonzero()
    return dense[sites.unbind(1)], sites.int()


def grid_coordinates(sizes: Any, device: Any = None) -> torch.Tensor:
    """Every index of an array of shape `sizes` in row-major order, as int32 rows."""
    sizes = [as_int("shape", size, 0) for size in sizes]
    expect_addressable(sizes)
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32, device=device) for size in sizes))


def expect_addressable(sizes: list[int]) -> None:
    if functools.reduce(operator.mul, sizes) > 2**48:
        raise ValueError(f"a dense array must have at most 2^48 elements, got shape {sizes}")
