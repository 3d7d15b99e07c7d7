"""Multi-scale deformable attention."""

from __future__ import annotations

from typing import Any, Sequence

from fatops._arguments import Array, as_finite, is_tensor
from fatops._backends.description import Result, like
from fatops._backends.operator import Operator


def ms_deform_attn(
    value: Array,
    spatial_shapes: Any,
    level_starts: Any,
    locations: Array,
    weights: Array,
    *,
    points_per_level: Sequence[int] | None = None,
    discrete: bool = False,
) -> Array:
    """out[n, q, m] = sum over levels l and points p of weights * bilinear(level l of value[n, :, m], locations).

    Args:
        value: [N, S, M, D]: S pixels over all levels, M heads of D channels.
        spatial_shapes: [L, 2], each level's (height, width): an integer array on any device, or a list.
        level_starts: [L], each level's first pixel, likewise; None for the running sum of height * width.
        locations: [N, Q, M, L, P, 2], (horizontal, vertical), with 0 and 1 at a map's outer edges.
        weights: [N, Q, M, L, P], used as given.
        points_per_level: For the ragged form, whose `locations` and `weights` have one axis T in place of L and P.
        discrete: Takes the one pixel at trunc(location * size + 0.5), clamped to the map, as RT-DETRv2 can.

    Returns:
        [N, Q, M * D] in `value`'s dtype. Each operand is read in its own dtype; sums are fp32, or fp64 for fp64 values.
    """
    if type(spatial_shapes) is type(level_starts) is type(value) and points_per_level is None:
        return FORWARD(value, locations, weights, spatial_shapes, level_starts, None, None, None, discrete)
    tables = _tables(value, spatial_shapes, level_starts, points_per_level)
    return FORWARD(value, locations, weights, *tables, discrete)


def ms_deform_attn_fused(
    value: Array,
    spatial_shapes: Any,
    level_starts: Any,
    reference_points: Array,
    offsets: Array,
    logits: Array,
    *,
    points_per_level: Sequence[int] | None = None,
    discrete: bool = False,
    box_scale: float = 0.5,
    levels_cover_value: bool = False,
) -> Array:
    """`ms_deform_attn` that works out the locations and the softmax itself, so that neither reaches memory.

    Args:
        reference_points: [N, Q, L or 1, 2] for points, which give `reference + offsets / (width, height)`, or
            [N, Q, L or 1, 4] for boxes (centre, size), which give `centre + offsets * size * box_scale / P`.
        offsets: In the shape of `locations`.
        logits: In the shape of `weights`. One softmax spans all the points of a head.
        levels_cover_value: Whether the levels' pixels must add up to S with `level_starts` too, as they must without.
    """
    tables = _tables(value, spatial_shapes, level_starts, points_per_level)
    scale = box_scale if type(box_scale) is float else as_finite("box_scale", box_scale)
    return FUSED(value, offsets, logits, reference_points, *tables, discrete, scale, levels_cover_value)


def _tables(value: Array, shapes: Any, starts: Any, points: Any) -> tuple[Any, ...]:
    """The shapes and the starts if they are arrays of `value`'s library, and then all three as flat lists."""
    if type(shapes) is type(starts) is type(value) and points is None:
        return shapes, starts, None, None, None
    shapes_list = starts_list = None
    if not _is_like(shapes, value):
        levels = _items("spatial_shapes", shapes)
        try:
            shapes, shapes_list = None, [size for height, width in levels for size in (height, width)]
        except (TypeError, ValueError):
            raise ValueError(f"each level of spatial_shapes must be (height, width), got {levels!r}") from None
    if starts is not None and not _is_like(starts, value):
        starts, starts_list = None, _items("level_starts", starts)
    return shapes, starts, shapes_list, starts_list, None if points is None else _items("points_per_level", points)


def _is_like(table: Any, value: Array) -> bool:
    return type(table) is type(value) or (is_tensor(table) and is_tensor(value))


def _items(name: str, table: Any) -> tuple[Any, ...]:
    items = table.tolist() if hasattr(table, "tolist") else table
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{name} must be an array, a list or a tuple, got {table!r}")
    if not items:
        raise ValueError(f"{name} must not be empty, got {table!r}")
    return tuple(items)


def _shapes(value: Array, locations: Array, *others: Any) -> list[Result]:
    batch, _, heads, channels = value.shape
    return [Result([batch, locations.shape[1], heads * channels])]


def attention_gradients(grad_output: Array, value: Array, shapes: Any, starts: Any, *samples: Array) -> tuple[Any, ...]:
    """The gradients of `ms_deform_attn`'s value, locations and weights."""
    return BACKWARD(grad_output, value, *samples, *_tables(value, shapes, starts, None))


def _composed(value: Array, *others: Any) -> Array:
    from fatops.reference import attention_with_torch as reference

    return reference.sample(value, *reference.plain_samples(value, *others))


def _composed_fused(value: Array, *others: Any) -> Array:
    from fatops.reference import attention_with_torch as reference

    return reference.sample(value, *reference.fused_samples(value, *others))


_FIRST_ORDER = "fatops.ms_deform_attn has no second derivative"
BACKWARD = Operator("deform_attn_backward", lambda *given: [*map(like, given[1:4])], backward=_FIRST_ORDER)
FUSED_BACKWARD = Operator("deform_attn_fused_backward", lambda *given: [*map(like, given[2:6])], backward=_FIRST_ORDER)
FORWARD = Operator("deform_attn", _shapes, adjoint=BACKWARD, composed=_composed)
FUSED = Operator("deform_attn_fused", _shapes, adjoint=FUSED_BACKWARD, composed=_composed_fused)
