"""StyleGAN3's alias-free activation.

With its `pieces` held fixed it is linear, and that tangent and its adjoint are each other's gradient, to any order.
"""

from __future__ import annotations

import math
from typing import Any

from numpy import ndarray

from fatops._arguments import Array, as_float, as_int, expect_impl, frozen, is_tensor
from fatops._backends.description import Result, is_channels_last, widened
from fatops._backends.operator import Operator
from fatops._ops.bias_act import bias_act
from fatops._ops.upfirdn2d import beside, filter_size, parse_padding


def filtered_lrelu(
    x: Array,
    fu: Array | None = None,
    fd: Array | None = None,
    b: Array | None = None,
    up: int = 1,
    down: int = 1,
    padding: Any = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Array:
    """Adds `b`, upsamples through `fu`, applies clamp(gain * leaky ReLU), and downsamples through `fd`.

    The upsampled image is never stored. There are derivatives of every order.

    Args:
        x: [N, C, H, W], with any strides. A channels_last input gives a channels_last result.
        fu, fd: Filters, as for `upfirdn2d`.
        b: [C], in any floating-point dtype. It is not added to the padding.
        up, down: The factors, for both axes.
        padding: An integer, (x, y), or (left, right, top, bottom), in upsampled pixels. Negative values crop.
        gain: Scales the activation; above 0.
        slope: For negative samples; at least 0.
        clamp: Limits the activation to [-clamp, clamp].
        flip_filter: Correlates instead of convolving.
        impl: StyleGAN's "cuda" or "ref". Both run the same kernels.
    """
    if impl != "cuda":
        expect_impl(impl)
    if isinstance(fu, ndarray) or isinstance(fd, ndarray):
        fu, fd = beside(x, fu), beside(x, fd)
    if fu is None and fd is None and _is_bias_act(x, b, up, down, padding, gain, slope):
        return bias_act(x, b, 1, "lrelu", slope, gain, clamp)
    return FORWARD(x, b, fu, fd, up, down, padding, gain, slope, clamp, flip_filter)


def _is_bias_act(x: Array, b: Any, up: Any, down: Any, padding: Any, gain: Any, slope: Any) -> bool:
    sides = padding if isinstance(padding, (list, tuple)) else [padding]
    if any(is_tensor(item) for item in (up, down, *sides)):  # A tracer must see where they came from.
        return False
    if as_int("up", up) != 1 or as_int("down", down) != 1 or parse_padding(padding) != (0, 0, 0, 0):
        return False
    is_valid = 0 < as_float("gain", gain) < math.inf and 0 <= as_float("slope", slope) < math.inf
    return is_valid and getattr(x, "ndim", 0) == 4 and (b is None or getattr(b, "shape", None) == x.shape[1:2])


def _shapes(x: Array, b: Any, fu: Any, fd: Any, up: int, down: int, padding: Any, *others: Any) -> list[Result]:
    batch, channels, height, width = x.shape
    left, right, top, bottom = padding
    (up_width, up_height), (down_width, down_height) = filter_size(fu, "fu"), filter_size(fd, "fd")
    height = max((height * up + top + bottom - up_height - down_height + 1) // down + 1, 0)
    width = max((width * up + left + right - up_width - down_width + 1) // down + 1, 0)
    # As `fatops::filtered_lrelu_piece_bytes`.
    rows, columns = max((height - 1) * down + down_height, 0), max((width - 1) * down + down_width, 0)
    plane = (rows + 15) // 16 * ((columns + 31) // 32) * 128 if x.element_size() == 2 else rows * ((columns + 3) // 4)
    y = Result([batch, channels, height, width], None, is_channels_last(x))
    return [y, Result([batch * channels * plane], "uint8")]


def _gradient_shapes(grad_y: Array, *others: Any) -> list[Result | None]:
    input_size, bias_dtype, _ = others[-3:]
    grad_x = Result([*grad_y.shape[:2], *input_size], None, is_channels_last(grad_y))
    return [grad_x, None if bias_dtype is None else Result([grad_y.shape[1]], bias_dtype)]


def _remember(ctx: Any, x: Array, b: Any, fu: Any, fd: Any, pieces: Array, *attributes: Any) -> None:
    ctx.save_for_backward(fu, fd, pieces)
    ctx.attributes = (*frozen(attributes), x.shape[2:], b.dtype if ctx.needs_input_grad[1] else None)


def _record(run: Any, ctx: Any, *arguments: Any) -> Array:
    y, pieces = run(WITH_PIECES, arguments)
    _remember(ctx, *arguments[:4], pieces, *arguments[4:])
    return y


def _record_tangent(run: Any, ctx: Any, *arguments: Any) -> Array:
    _remember(ctx, *arguments)
    return run(TANGENT, arguments)


def _backward(ctx: Any, grad_y: Array) -> tuple[Any, ...]:
    return BACKWARD(grad_y, *ctx.saved_tensors, *ctx.attributes)


def _record_backward(run: Any, ctx: Any, *arguments: Any) -> tuple[Any, ...]:
    ctx.save_for_backward(*arguments[1:4])
    ctx.attributes = arguments[4:11]
    return run(BACKWARD, arguments)


def _second_backward(ctx: Any, on_grad_x: Array, on_grad_b: Array | None) -> tuple[Any, ...]:
    return (TANGENT(on_grad_x, on_grad_b, *ctx.saved_tensors, *ctx.attributes),)


def _composed(x: Array, b: Array | None, fu: Array | None, fd: Array | None, *attributes: Any) -> Array:
    from fatops.reference import with_torch

    wide = widened(x)
    return with_torch.filtered_lrelu(wide, fu, fd, None if b is None else b.to(wide.dtype), *attributes).to(x.dtype)


FORWARD = Operator("filtered_lrelu", _shapes, _record, _backward, differentiable=2, composed=_composed)
WITH_PIECES = FORWARD.with_saved_output("filtered_lrelu_with_pieces")
TANGENT = Operator(
    "filtered_lrelu_tangent",
    lambda *arguments: _shapes(*arguments[:4], *arguments[5:]),
    _record_tangent,
    _backward,
    differentiable=2,
)
BACKWARD = Operator("filtered_lrelu_backward", _gradient_shapes, _record_backward, _second_backward, differentiable=1)
