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


class Points:
    """The levels' `shapes`, `starts` and `counts` of points.

    For each of a head's T points, it has the `level`, and that level's `size` (width, height), `start` and `count`.
    """

    def __init__(self, value: Array, locations: Array, shapes: Any, starts: Any, *lists: Any, cover: bool) -> None:
        import torch

        shapes_list, starts_list, points_per_level = lists
        shapes = torch.tensor(shapes_list).view(-1, 2) if shapes is None else shapes
        self.shapes = shapes = shapes.to(value.device, torch.int64)
        areas = shapes[:, 0] * shapes[:, 1]
        cover = cover or (starts is None and starts_list is None)
        if starts is None:
            starts = areas.cumsum(0) - areas if starts_list is None else torch.tensor(starts_list)
        self.starts = starts = starts.to(value.device, torch.int64)
        self.counts = counts = points_per_level or [int(locations.shape[4])] * int(shapes.shape[0])
        self.level = [level for level, count in enumerate(counts) for _ in range(count)]
        self.size, self.start = shapes.flip(1)[self.level], starts[self.level]
        self.count = shapes.new_tensor([counts[level] for level in self.level])
        # A table on the GPU has not been checked.
        self.fit = (shapes >= 0).all() & ((starts >= 0) & (starts + areas <= value.shape[1])).all()
        if cover:
            self.fit = self.fit & (areas.sum() == value.shape[1])


def plain_samples(value: Array, locations: Array, weights: Array, *others: Any) -> tuple[Array, Array, Points, bool]:
    """From the arguments of `FORWARD`: locations [N, Q, M, T, 2], weights [N, Q, M, T], the points, and `discrete`."""
    *tables, discrete = others
    points, dtype = Points(value, locations, *tables, cover=False), widened(value).dtype
    return locations.flatten(3, -2).to(dtype), weights.flatten(3).to(dtype), points, discrete


def fused_samples(value: Array, offsets: Array, logits: Array, *others: Any) -> tuple[Array, Array, Points, bool]:
    """As `plain_samples`, from the arguments of `FUSED`."""
    reference_points, *tables, discrete, box_scale, cover = others
    points, dtype = Points(value, offsets, *tables, cover=cover), widened(value).dtype
    offsets = offsets.flatten(3, -2).to(dtype)
    level = points.level if reference_points.shape[2] > 1 else [0] * len(points.level)
    reference = reference_points.to(dtype)[:, :, level][:, :, None]
    if reference.shape[-1] == 2:
        locations = reference + offsets / points.size
    else:
        locations = reference[..., :2] + offsets * reference[..., 2:] * (box_scale / points.count[:, None].to(dtype))
    return locations, logits.flatten(3).to(dtype).softmax(-1), points, discrete


def _sample(value: Array, locations: Array, weights: Array, points: Points, discrete: bool) -> Array:
    """One masked gather of whole rows for each corner. A corner outside its map takes an added pixel of zeros."""
    import torch

    batch, pixels, heads, channels = value.shape
    rows = torch.cat([widened(value), widened(value).new_zeros(batch, 1, heads, channels)], 1).flatten(0, 2)
    image = torch.arange(batch, device=value.device)[:, None, None, None]
    first_row = image * ((pixels + 1) * heads) + torch.arange(heads, device=value.device)[:, None]
    size = points.size
    place = locations * size + (0.5 if discrete else -0.5)
    is_near = place.isfinite() if discrete else (place > -1) & (place < size)
    is_near = is_near[..., 0] & is_near[..., 1]
    place, weights = place.masked_fill(~is_near[..., None], 0), weights.masked_fill(~is_near, 0)
    corner = (
        torch.minimum(place.detach().clamp(min=0), size.to(place.dtype) - 1) if discrete else place.detach()
    ).floor()
    left, top = corner[..., 0].long(), corner[..., 1].long()
    right_share, lower_share = (place - corner)[..., 0], (place - corner)[..., 1]
    total: Any = 0
    for right, down in [(0, 0)] if discrete else [(0, 0), (1, 0), (0, 1), (1, 1)]:
        column, row = left + right, top + down
        index = points.start + row * size[:, 0] + column
        is_inside = is_near & points.fit & (column >= 0) & (column < size[:, 0]) & (row >= 0) & (row < size[:, 1])
        index = first_row + index.masked_fill(~is_inside, pixels) * heads
        share = weights
        if not discrete:
            share = share * (right_share if right else 1 - right_share) * (lower_share if down else 1 - lower_share)
        taken = rows.index_select(0, index.flatten()).view(*index.shape, channels)
        total = total + (taken * share[..., None]).sum(3)
    return total.flatten(2).masked_fill(~points.fit, float("nan")).to(value.dtype)


def _composed(value: Array, *others: Any) -> Array:
    return _sample(value, *plain_samples(value, *others))


def _composed_fused(value: Array, *others: Any) -> Array:
    return _sample(value, *fused_samples(value, *others))


_FIRST_ORDER = "fatops.ms_deform_attn has no second derivative"
FORWARD = Operator("deform_attn", _shapes, _record, _backward, composed=_composed)
FUSED = Operator("deform_attn_fused", _shapes, _record_fused, _backward, composed=_composed_fused)
BACKWARD = Operator("deform_attn_backward", lambda *given: [*map(like, given[1:4])], backward=_FIRST_ORDER)
FUSED_BACKWARD = Operator("deform_attn_fused_backward", lambda *given: [*map(like, given[2:6])], backward=_FIRST_ORDER)
