"""Fused bias, activation, gain and clamp, with derivatives to the second order.

A piecewise-linear activation keeps only its `pieces`: two bits for each element, which say on which straight piece of
the function it lay. It keeps neither x nor y, so y may be changed in place.
"""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array, as_int, expect_impl
from fatops._backends.description import Result, is_channels_last, widened
from fatops._backends.operator import Operator

_MAX_RANK = 8
_PIECEWISE_LINEAR = ("linear", "relu", "lrelu")


def bias_act(
    x: Array,
    b: Array | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Array:
    """y = clamp(gain * act(x + b)), with first and second derivatives.

    Args:
        x: Any shape and strides. A channels_last input gives a channels_last result.
        b: 1-D, along axis `dim` of `x`, in any floating-point dtype.
        act: linear, relu, lrelu, tanh, sigmoid, elu, selu, softplus or swish.
        alpha: The negative slope of lrelu; 0.2 by default.
        gain: By default the square root of 2 for relu, lrelu and swish, and otherwise 1.
        clamp: Limits the result to [-clamp, clamp].
        impl: StyleGAN's "cuda" or "ref". Both run the same kernels.
    """
    if impl != "cuda":
        expect_impl(impl)
    if getattr(x, "ndim", 0) > _MAX_RANK:
        axis = 0 if b is None else as_int("dim", dim, 0, x.ndim - 1)
        before = 1
        for size in x.shape[:axis]:
            before *= size
        flat = x.reshape(before, x.shape[axis], -1 if before * x.shape[axis] else 0)
        return FORWARD(flat, b, 1, act, alpha, gain, clamp).reshape(x.shape)
    return FORWARD(x, b, dim, act, alpha, gain, clamp)


def _shapes(x: Array, *others: Any) -> list[Result]:
    return [Result(x.shape, None, is_channels_last(x)), Result([(x.numel() + 7) // 8 * 2], "uint8")]


def _gradient_shapes(grad: Array, x: Any, b: Any, pieces: Any, dim: int, *attributes: Any) -> list[Result | None]:
    channels_last, bias_dtype, _ = attributes[-3:]
    grad_b = None if bias_dtype is None else Result([grad.shape[dim]], bias_dtype)
    return [Result(grad.shape, None, channels_last), grad_b]


def _record(run: Any, ctx: Any, *arguments: Any) -> Array:
    x, b, _, act, _, _, clamp = arguments
    if act == "linear" and clamp is None:
        y = run(FORWARD, arguments)
        ctx.save_for_backward(None, None, None)
    elif act in _PIECEWISE_LINEAR:
        y, pieces = run(WITH_PIECES, arguments)
        ctx.save_for_backward(None, None, pieces)
    else:
        y = run(FORWARD, arguments)
        ctx.save_for_backward(x, b, None)
    ctx.attributes = (*arguments[2:], not y.is_contiguous(), b.dtype if ctx.needs_input_grad[1] else None)
    return y


def _backward(ctx: Any, grad_y: Array) -> tuple[Any, ...]:
    return BACKWARD(grad_y, *ctx.saved_tensors, *ctx.attributes)


def _record_backward(run: Any, ctx: Any, *arguments: Any) -> tuple[Any, ...]:
    grad, x, b, pieces, *ctx.attributes = arguments[:10]
    ctx.set_materialize_grads(False)
    ctx.shape, ctx.dtype = grad.shape, grad.dtype
    ctx.save_for_backward(None if ctx.attributes[1] in _PIECEWISE_LINEAR else grad, x, b, pieces)
    return run(BACKWARD, arguments)


def _second_backward(ctx: Any, on_grad_x: Array | None, on_grad_b: Array | None) -> tuple[Any, ...]:
    grad, x, b, pieces = ctx.saved_tensors
    total = on_grad_x
    if on_grad_b is not None:
        shape = [-1 if axis == ctx.attributes[0] else 1 for axis in range(len(ctx.shape))]
        spread = on_grad_b.to(ctx.dtype).reshape(shape).expand(ctx.shape)
        total = spread if total is None else total + spread
    if total is None:
        return ()
    for_grad, for_x, for_b = ctx.needs_input_grad[:3]
    of_grad = BACKWARD(total, x, b, pieces, *ctx.attributes)[0] if for_grad else None
    if grad is None or not (for_x or for_b):
        return (of_grad,)
    return (of_grad, *SECOND_BACKWARD(total * grad, x, b, None, *ctx.attributes, b.dtype if for_b else None))


def _composed(x: Array, b: Array | None, *attributes: Any) -> Array:
    from fatops.reference import with_torch

    return with_torch.bias_act(widened(x), b, *attributes).to(x.dtype)


FORWARD = Operator("bias_act", _shapes, _record, _backward, composed=_composed)
WITH_PIECES = FORWARD.with_saved_output("bias_act_with_pieces")
BACKWARD = Operator("bias_act_backward", _gradient_shapes, _record_backward, _second_backward)
SECOND_BACKWARD = Operator(
    "bias_act_second_backward",
    _gradient_shapes,
    backward="fatops.bias_act has no third derivative for a smooth activation",
)
