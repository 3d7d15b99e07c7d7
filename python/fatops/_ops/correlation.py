"""Correlation, the cost volume of optical-flow networks."""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array
from fatops._backends.description import Result, like, widened
from fatops._backends.operator import Operator


def correlation(
    a: Array,
    b: Array,
    max_displacement: int = 4,
    *,
    kernel_size: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    padding: int | None = None,
) -> Array:
    """out[(v, u), y, x] = mean over the channels of a[y, x] * b[y + v, x + u]. Results are bit-repeatable.

    Args:
        a, b: [N, C, H, W].
        max_displacement: v and u are the multiples of `stride2` that are at most this far from 0.
        kernel_size: The side of the patch over which the mean is also taken; odd.
        stride1: The distance between output pixels.
        padding: Zeros on every side; by default `max_displacement + kernel_size // 2`, which keeps the size.

    Returns:
        [N, D * D, height, width] in `a`'s dtype, for D displacements each way, of which v changes more slowly.
    """
    return FORWARD(a, b, max_displacement, kernel_size, stride1, stride2, padding)


def _shapes(a: Array, b: Array, reach: int, kernel_size: int, stride1: int, stride2: int, padding: Any) -> list[Result]:
    least = kernel_size + 2 * (reach - (reach + kernel_size // 2 if padding is None else padding))
    batch, _, height, width = a.shape
    side = reach // stride2 * 2 + 1
    return [Result([batch, side * side, *(max((size - least) // stride1 + 1, 0) for size in (height, width))])]


def _composed(a: Array, b: Array, reach: int, kernel_size: int, stride1: int, stride2: int, padding: Any) -> Array:
    from fatops.reference import dain_with_torch

    geometry = {"kernel_size": kernel_size, "stride1": stride1, "stride2": stride2, "padding": padding}
    return dain_with_torch.correlation(widened(a), widened(b), reach, **geometry).to(a.dtype)


BACKWARD = Operator(
    "correlation_backward",
    lambda grad_output, a, b, *others: [like(a), like(b)],
    backward="fatops.correlation has no second derivative",
)
FORWARD = Operator("correlation", _shapes, adjoint=BACKWARD, composed=_composed)
