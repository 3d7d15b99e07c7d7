"""Filter interpolation, the adaptive warp of MEMC-Net and DAIN."""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array
from fatops._backends.description import Result, like, widened
from fatops._backends.operator import Operator


def filter_interpolation(image: Array, flow: Array, filter: Array) -> Array:
    """out[c, p] = sum over the K x K taps near p + flow[p] of bilinear weight * filter[tap, p] * image[c, tap].

    Each quadrant of the taps has one of the four bilinear weights. Taps are clamped to the image. A pixel copies
    `image` instead if its flow leaves the image, or reaches half its width or height. Results are bit-repeatable.

    Args:
        image: [N, C, H, W].
        flow: [N, 2, H, W]: (horizontal, vertical), in pixels.
        filter: [N, K * K, H, W], row by row, used as given.

    Returns:
        [N, C, H, W] in `image`'s dtype. Positions and sums are fp32, or fp64 for an fp64 image.
    """
    return FORWARD(image, flow, filter)


def _gradient_shapes(grad_output: Array, image: Any, flow: Array, filter: Array, wanted: Any) -> list[Result | None]:
    return [like(grad_output if image is None else image), like(flow), like(filter)]


def _record(run: Any, ctx: Any, image: Array, flow: Array, filter: Array) -> Array:
    output = run(FORWARD, (image, flow, filter))
    ctx.save_for_backward(image if flow.requires_grad or filter.requires_grad else None, flow, filter)
    return output


def _backward(ctx: Any, grad_output: Array) -> tuple[Any, ...]:
    return BACKWARD(grad_output, *ctx.saved_tensors, ctx.needs_input_grad)


def _composed(image: Array, flow: Array, filter: Array) -> Array:
    from fatops.reference import dain_with_torch

    wide = widened(image)
    return dain_with_torch.filter_interpolation(wide, flow.to(wide.dtype), filter.to(wide.dtype)).to(image.dtype)


FORWARD = Operator("filter_interpolation", lambda image, *others: [like(image)], _record, _backward, composed=_composed)
BACKWARD = Operator(
    "filter_interpolation_backward", _gradient_shapes, backward="fatops.filter_interpolation has no second derivative"
)
