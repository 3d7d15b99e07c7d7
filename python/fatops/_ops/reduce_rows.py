"""Sums, means and maxima of feature rows along links, as `fatops.sparse.RowLinks` offers them.

The arguments are (features, channel_weights, weights, targets, starts, entries, rows, scatter, reduction). A scatter,
and the gradient of a gather, need the `starts` and `entries` of `GROUP_LINKS(targets, target_rows)`.
"""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array
from fatops._backends.description import Result, like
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
    from fatops.reference import sparse_with_torch

    return sparse_with_torch.reduce_rows(features, channel_weights, weights, targets, *others[-3:])


FORWARD = Operator("reduce_rows", _shapes, _record, _backward, differentiable=2, composed=_composed)
WITH_RECORD = FORWARD.with_saved_output("reduce_rows_with_record")
BACKWARD = Operator("reduce_rows_backward", _gradient_shapes, backward="fatops.sparse has no second derivatives")
GROUP_LINKS = Operator("group_links")
