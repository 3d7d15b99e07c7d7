"""Deformable convolution: DCNv1 and, with a mask, DCNv2."""

from __future__ import annotations

from typing import Any, Sequence

from fatops._arguments import Array
from fatops._backends.description import Result, is_channels_last, widened
from fatops._backends.operator import Operator, backend_of


def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Array | None = None,
) -> Array:
    """A convolution whose taps are moved by `offset`, sampled bilinearly and scaled by `mask`.

    The arguments are those of `torchvision.ops.deform_conv2d`. With K = kh * kw taps, the numbers of groups and of
    offset groups G follow from the shapes. On a GPU, fp32 follows `torch.backends.cudnn.allow_tf32`.

    Args:
        input: [N, C, H, W]. Under autocast it is cast as for a convolution.
        offset: [N, 2 * G * K, output height, output width]: for each offset group and tap, y and then x, in pixels.
        weight: [O, C / groups, kh, kw]. It is rounded to the dtype of `input`.
        bias: [O].
        stride, padding, dilation: One integer, or one for the height and one for the width.
        mask: [N, G * K, output height, output width]. No sigmoid is applied.

    Returns:
        [N, O, output height, output width] in the dtype and the memory format of `input`.
    """
    input = backend_of("input", input).autocast(input)
    return FORWARD(input, offset, weight, bias, mask, stride, padding, dilation)


def _shapes(input: Array, offset: Array, weight: Array, bias: Any, mask: Any, *geometry: Any) -> list[Result]:
    sizes = [
        (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for size, kernel, stride, padding, dilation in zip(input.shape[2:], weight.shape[2:], *geometry)
    ]
    return [Result([input.shape[0], weight.shape[0], *sizes], None, is_channels_last(input))]


def _in_format_of(array: Array | None) -> Result | None:
    return None if array is None else Result(array.shape, array.dtype, is_channels_last(array))


def _gradient_shapes(grad: Array, input: Array, offset: Array, weight: Array, mask: Any, *others: Any) -> list[Any]:
    bias_dtype = others[-2]
    grad_bias = None if bias_dtype is None else Result([weight.shape[0]], bias_dtype)
    return [*map(_in_format_of, (input, offset, weight)), grad_bias, _in_format_of(mask)]


def _composed(input: Array, offset: Array, weight: Array, bias: Any, mask: Any, *geometry: Any) -> Array:
    from fatops.reference import deform_conv_with_torch

    wide = widened(input)
    offset, weight, bias, mask = (
        None if array is None else array.to(wide.dtype) for array in (offset, weight.to(input.dtype), bias, mask)
    )
    stride, padding, dilation = geometry
    output = deform_conv_with_torch.deform_conv2d(wide, offset, weight, bias, stride, padding, dilation, mask)
    return output.to(input.dtype)


BACKWARD = Operator(
    "deform_conv2d_backward", _gradient_shapes, backward="fatops.deform_conv2d has no second derivative"
)
FORWARD = Operator("deform_conv2d", _shapes, adjoint=BACKWARD, composed=_composed)
