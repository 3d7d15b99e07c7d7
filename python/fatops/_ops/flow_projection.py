"""Flow projection, plain and depth-aware."""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array
from fatops._backends.description import Result, like, widened
from fatops._backends.operator import Operator


def flow_projection(
    flow: Array, weight: Array | None = None, fill_holes: bool = False, *, return_count: bool = False
) -> Any:
    """out[t] = -(sum of weight * flow) / (sum of weight), over the pixels that `flow` takes next to pixel t.

    A pixel hits the 2 x 2 pixels around the place where it lands, each in full. One that leaves the frame is dropped.

    Args:
        flow: [N, 2, H, W]: (horizontal, vertical), in pixels.
        weight: [N, 1, H, W], such as the inverse depth; None for 1.
        fill_holes: Gives a pixel that nothing hits the mean of the nearest hit pixels to its left, right, top and
            bottom, instead of 0. Gradients treat such values as constants.
        return_count: Also returns the sum of the weights, [N, 1, H, W] in fp32 or fp64, which has no gradient.

    Returns:
        [N, 2, H, W] in `flow`'s dtype. Positions and sums are fp32, or fp64 for fp64.
    """
    results = FORWARD(flow, weight, fill_holes)
    return results if return_count else results[0]


def _shapes(flow: Array, weight: Any, fill_holes: bool, output_dtype: Any, wanted: Any) -> list[Result]:
    batch, _, height, width = flow.shape
    count = Result([batch, 1, height, width], "float32" if flow.element_size() == 2 else None)
    return [Result(flow.shape, output_dtype), count]


def _record(run: Any, ctx: Any, flow: Array, weight: Array | None, *attributes: Any) -> tuple[Array, Array]:
    output, count = run(FORWARD, (flow, weight, *attributes[:2]))
    ctx.mark_non_differentiable(count)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(flow, weight, output if ctx.needs_input_grad[1] else None, count)
    return output, count


def _backward(ctx: Any, grad_output: Array | None, grad_count: None) -> tuple[Any, ...]:
    if grad_output is None:
        return ()
    flow, weight, output, count = ctx.saved_tensors
    if output is not None and output.element_size() == 2:
        # The weight's gradient is a small difference between a flow and the output, which 16 bits would lose.
        output, _ = FORWARD(flow.detach(), weight.detach(), False, count.dtype, (True, False))
    return BACKWARD(grad_output, flow, weight, output, count, ctx.needs_input_grad)


def _composed(flow: Array, weight: Array | None, fill_holes: bool, dtype: Any, wanted: Any) -> tuple[Array, Array]:
    from fatops.reference import dain_with_torch

    wide = widened(flow)
    weight = None if weight is None else weight.to(wide.dtype)
    output, count = dain_with_torch.flow_projection(wide, weight, fill_holes, return_count=True)
    return output.to(dtype or flow.dtype), count


FORWARD = Operator("flow_projection", _shapes, _record, _backward, composed=_composed)
BACKWARD = Operator(
    "flow_projection_backward",
    lambda grad_output, flow, weight, *others: [like(flow), like(weight)],
    backward="fatops.flow_projection has no second derivative",
)
