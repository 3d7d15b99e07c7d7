"""Sampling and searching point clouds. Distances are fp32 for every dtype, and alike on the CPU and the GPU."""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array, is_tensor
from fatops._backends.description import Result
from fatops._backends.operator import Operator
from fatops._cached import cache_type


def furthest_point_sample(points: Array, picks: int) -> Array:
    """int32 [B, picks]: from each cloud of `points` [B, N, 3], point 0 and then the furthest from those picked so far.

    Of equally distant points it picks the lowest index, and once no distinct finite point is left it picks 0.
    """
    return SAMPLE(points, picks)


def ball_query(
    points: Array,
    centres: Array,
    radius: float,
    neighbors: int,
    *,
    point_counts: Array | None = None,
    centre_counts: Array | None = None,
) -> Array:
    """For each centre, the first `neighbors` points of its cloud, by index, that are nearer than `radius`.

    Args:
        points, centres: [B, N, 3] and [B, M, 3], or with counts [N, 3] and [M, 3]: the clouds end to end.
        point_counts, centre_counts: int32 or int64 [B], the rows of each cloud. Checking them waits for the GPU, except
            while a graph is traced or captured.

    Returns:
        int32 [B, M, neighbors] or [M, neighbors], counted from the start of each cloud. A short row is filled with its
        first index, and an empty one with -1.
    """
    result = QUERY(points, centres, point_counts, centre_counts, radius, neighbors)
    if point_counts is not None and _can_read(point_counts):
        expect_counts("point_counts", point_counts, len(points))
        expect_counts("centre_counts", centre_counts, len(centres))
    return result


def expect_counts(name: str, counts: Array, rows: int) -> list[int]:
    """Returns them. The library checks only counts that are on the host."""
    values = counts.tolist()
    if sum(values) != rows or min(values, default=0) < 0:
        raise ValueError(f"{name} must be at least 0 and add up to the {rows} rows, got {values}")
    return values


def _can_read(array: Array) -> bool:
    if is_tensor(array):
        from fatops._backends import tracing

        if tracing.is_compiling() or not array.is_cuda or tracing.is_transforming() or tracing.hides_values(array):
            return False
    return not cache_type(array).is_capturing(array)


def _query_shapes(points: Array, centres: Array, *others: Any) -> list[Result]:
    return [Result([*centres.shape[:-1], others[-1]], "int32")]


SAMPLE = Operator("furthest_point_sample", lambda points, picks: [Result([points.shape[0], picks], "int32")])
QUERY = Operator("ball_query", _query_shapes)
