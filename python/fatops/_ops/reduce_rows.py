"""Sums, means and maxima of feature rows along links, as `fatops.sparse.RowLinks` offers them.

The arguments are (features, channel_weights, weights, targets, starts, entries, rows, scatter, reduction). A scatter,
and the gradient of a gather, need the `starts` and `entries` of `GROUP_LINKS(targets, target_rows)`.
"""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array
from fatops._backends.description import Result, like, widened
from fatops._backends.operator import Operator


def _shapes(features: Array, *others: Any) -> list[Result]:
    rows, _, reduction = others[-3:]
    channels = features.shape[1]
    return [Result([rows, channels]), Result([rows, channels if reduction == "max" else 1], "int32")]


def _gradient_shapes(grad_output: Array, features: Any, channel_weights: Any, *others: Any) -> list[Result | None]:
    return [Result([others[-4], grad_output.shape[1]]), like(channel_weights)]


def _record(run: Any, ctx: Any, *arguments: Any) -> Array:
    features, *operands, _, scatter, reduction = arguments
    output, record = (run(FORWARD, arguments), None) if reduction == "sum" else run(WITH_RECORD, arguments)
    # Only the channel weights' gradient reads the features.
    ctx.save_for_backward(features if ctx.needs_input_grad[1] else None, *operands, record)
    ctx.attributes = (features.shape[0], scatter, reduction)
    return output


def _backward(ctx: Any, grad_output: Array) -> tuple[Any, ...]:
    return BACKWARD(grad_output, *ctx.saved_tensors, *ctx.attributes, ctx.needs_input_grad)


def _composed(features: Array, channel_weights: Any, weights: Any, targets: Array, *others: Any) -> Array:
    import torch

    rows, scatter, reduction = others[-3:]
    wide, (count, volume), channels = widened(features), targets.shape, features.shape[1]
    own = torch.arange(count, device=targets.device)[:, None].expand(count, volume)
    is_absent = (targets < 0) | (targets >= (rows if scatter else features.shape[0]))
    sources, sinks = (own, targets.long()) if scatter else (targets.long(), own)
    # Absent links lead from one added row to another.
    terms = torch.cat([wide, wide.new_zeros(1, channels)])[sources.masked_fill(is_absent, features.shape[0])]
    sinks = sinks.masked_fill(is_absent, rows).flatten()
    if weights is not None:
        terms = terms * weights.to(wide.dtype)[..., None]
    if channel_weights is not None:
        terms = terms * channel_weights.to(features.dtype).to(wide.dtype)
    terms = terms.flatten(0, 1)
    if reduction == "max":
        index, values, links = sinks[:, None].expand(-1, channels), terms.detach(), count * volume
        best = values.new_zeros(rows + 1, channels).scatter_reduce(0, index, values, "amax", include_self=False)
        numbers = torch.arange(links, device=targets.device)[:, None].expand(-1, channels)
        numbers = numbers.masked_fill((values != best.gather(0, index)) & ~values.isnan(), links)
        winners = numbers.new_full((rows + 1, channels), links).scatter_reduce(0, index, numbers, "amin")
        return torch.cat([terms, terms.new_zeros(1, channels)]).gather(0, winners)[:rows].to(features.dtype)
    total = terms.new_zeros(rows + 1, channels).index_add(0, sinks, terms)
    if reduction == "mean":
        total = total / sinks.new_zeros(rows + 1).index_add(0, sinks, torch.ones_like(sinks)).clamp(min=1)[:, None]
    return total[:rows].to(features.dtype)


FORWARD = Operator("reduce_rows", _shapes, _record, _backward, differentiable=2, composed=_composed)
WITH_RECORD = FORWARD.with_saved_output("reduce_rows_with_record")
BACKWARD = Operator("reduce_rows_backward", _gradient_shapes, backward="fatops.sparse has no second derivatives")
GROUP_LINKS = Operator("group_links")
