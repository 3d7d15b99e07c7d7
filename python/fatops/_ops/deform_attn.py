"""Multi-scale deformable attention."""

from __future__ import annotations

from typing import Any, Sequence

from fatops._arguments import Array, as_finite
from fatops._backends.description import Result, like, widened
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
    return type(table) is type(value) or (hasattr(table, "is_quantized") and hasattr(value, "is_quantized"))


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


def _record(run: Any, ctx: Any, *arguments: Any) -> Array:
    output = run(FORWARD, arguments)
    ctx.save_for_backward(*arguments[:5])
    ctx.adjoint, ctx.attributes = BACKWARD, arguments[5:]
    return output


def _record_fused(run: Any, ctx: Any, *arguments: Any) -> Array:
    output = run(FUSED, arguments)
    ctx.save_for_backward(output, *arguments[:6])
    ctx.adjoint, ctx.attributes = FUSED_BACKWARD, arguments[6:]
    return output


def _backward(ctx: Any, grad_output: Array) -> tuple[Any, ...]:
    return ctx.adjoint(grad_output, *ctx.saved_tensors, *ctx.attributes, ctx.needs_input_grad)


def attention_gradients(grad_output: Array, value: Array, shapes: Any, starts: Any, *samples: Array) -> tuple[Any, ...]:
    """The gradients of `ms_deform_attn`'s value, locations and weights."""
    return BACKWARD(grad_output, value, *samples, *_tables(value, shapes, starts, None))


class _Points:
    """For each of a head's T points: its `level`, and that level's `size` (width, height), `start` and `count`."""

    def __init__(self, value: Array, locations: Array, shapes: Any, starts: Any, *lists: Any, cover: bool) -> None:
        import torch

        shapes_list, starts_list, points_per_level = lists
        shapes = torch.tensor(shapes_list).view(-1, 2) if shapes is None else shapes
        shapes = shapes.to(value.device, torch.int64)
        areas = shapes[:, 0] * shapes[:, 1]
        cover = cover or (starts is None and starts_list is None)
        if starts is None:
            starts = areas.cumsum(0) - areas if starts_list is None else torch.tensor(starts_list)
        starts = starts.to(shapes)
        counts = points_per_level or [locations.shape[4]] * shapes.shape[0]
        self.level = [level for level, count in enumerate(counts) for _ in range(count)]
        self.size, self.start = shapes.flip(1)[self.level], starts[self.level]
        self.count = shapes.new_tensor([counts[level] for level in self.level])
        # A table on the GPU has not been checked.
        self.fit = (shapes >= 0).all() & ((starts >= 0) & (starts + areas <= value.shape[1])).all()
        if cover:
            self.fit = self.fit & (areas.sum() == value.shape[1])


def _sample(value: Array, locations: Array, weights: Array, points: _Points, discrete: bool) -> Array:
    """One masked gather for each corner. `locations` is [N, Q, M, T, 2], and `weights` [N, Q, M, T]."""
    import torch

    batch, pixels, heads, channels = value.shape
    planes = torch.cat([widened(value), widened(value).new_zeros(batch, 1, heads, channels)], 1).transpose(1, 2)
    size = points.size
    place = locations * size + (0.5 if discrete else -0.5)
    is_near = place.isfinite() if discrete else (place > -1) & (place < size)
    is_near = is_near.all(-1, keepdim=True)
    place, weights = place.masked_fill(~is_near, 0), weights.masked_fill(~is_near[..., 0], 0)
    corner = torch.minimum(place.detach().clamp(min=0).trunc(), size - 1) if discrete else place.detach().floor()
    total: Any = 0
    for step in [[0, 0]] if discrete else [[0, 0], [1, 0], [0, 1], [1, 1]]:
        pixel = corner.long() + size.new_tensor(step)
        is_inside = (is_near & (pixel >= 0) & (pixel < size)).all(-1)
        index = (points.start + pixel[..., 1] * size[:, 0] + pixel[..., 0]).clamp(0, pixels)
        index = index.masked_fill(~is_inside, pixels).transpose(1, 2)
        taken = planes.gather(2, index.flatten(2)[..., None].expand(-1, -1, -1, channels))
        share = weights
        for axis, is_next in enumerate([] if discrete else step):
            share = share * ((place - corner)[..., axis] if is_next else 1 - (place - corner)[..., axis])
        total = total + (taken.reshape(*index.shape, channels) * share.transpose(1, 2)[..., None]).sum(3)
    return total.transpose(1, 2).flatten(2).masked_fill(~points.fit, float("nan")).to(value.dtype)


def _composed(value: Array, locations: Array, weights: Array, *others: Any) -> Array:
    *tables, discrete = others
    points, dtype = _Points(value, locations, *tables, cover=False), widened(value).dtype
    return _sample(value, locations.flatten(3, -2).to(dtype), weights.flatten(3).to(dtype), points, discrete)


def _composed_fused(value: Array, offsets: Array, logits: Array, reference_points: Array, *others: Any) -> Array:
    *tables, discrete, box_scale, cover = others
    points, dtype = _Points(value, offsets, *tables, cover=cover), widened(value).dtype
    offsets = offsets.flatten(3, -2).to(dtype)
    level = points.level if reference_points.shape[2] > 1 else [0] * len(points.level)
    reference = reference_points.to(dtype)[:, :, None, level]
    if reference.shape[-1] == 2:
        locations = reference + offsets / points.size
    else:
        locations = reference[..., :2] + offsets * reference[..., 2:] * (box_scale / points.count[:, None].to(dtype))
    return _sample(value, locations, logits.flatten(3).to(dtype).softmax(-1), points, discrete)


_FIRST_ORDER = "fatops.ms_deform_attn has no second derivative"
FORWARD = Operator("deform_attn", _shapes, _record, _backward, composed=_composed)
FUSED = Operator("deform_attn_fused", _shapes, _record_fused, _backward, composed=_composed_fused)
BACKWARD = Operator("deform_attn_backward", lambda *given: [*map(like, given[1:4])], backward=_FIRST_ORDER)
FUSED_BACKWARD = Operator("deform_attn_fused_backward", lambda *given: [*map(like, given[2:6])], backward=_FIRST_ORDER)
