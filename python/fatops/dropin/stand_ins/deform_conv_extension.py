"""fatops in place of the DCNv1 and DCNv2 functions that mmcv, detectron2 and BasicSR share.

mmcv passes the numbers by keyword, so the names are its own. DCNv1's put the width first, and call the stride `d`.
`columns`, `ones` and `im2col_step` arrange the originals' scratch memory, and are ignored.
"""

from __future__ import annotations

from torch import Tensor

from fatops._for_dropins import as_float
from fatops.dropin._deform_conv import Convolution

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    sizes = (kH, kW, dH, dW, padH, padW, dilationH, dilationW)
    Convolution(input, offset, None, weight, None, sizes, group, deformable_group).write_result(output)


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradInput: Tensor,
    gradOffset: Tensor,
    weight: Tensor,
    columns: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    sizes = (kH, kW, dH, dW, padH, padW, dilationH, dilationW)
    convolution = Convolution(input, offset, None, weight, None, sizes, group, deformable_group)
    convolution.write_gradients(gradOutput, {"input": gradInput, "offset": gradOffset})


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradWeight: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    scale: float,
    im2col_step: int,
) -> None:
    sizes = (kH, kW, dH, dW, padH, padW, dilationH, dilationW)
    # The weight is not given, and its gradient needs only its shape.
    convolution = Convolution(input, offset, None, gradWeight, None, sizes, group, deformable_group)
    convolution.write_gradients(gradOutput, {"weight": gradWeight}, as_float("scale", scale))


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    sizes = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
    convolution = Convolution(input, offset, mask, weight, bias if with_bias else None, sizes, group, deformable_group)
    convolution.write_result(output)


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    sizes = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
    convolution = Convolution(input, offset, mask, weight, bias if with_bias else None, sizes, group, deformable_group)
    buffers = {"input": grad_input, "offset": grad_offset, "mask": grad_mask, "weight": grad_weight}
    convolution.write_gradients(grad_output, {**buffers, "bias": grad_bias} if with_bias else buffers)
