"""fatops in place of the convolution in the `_ext` of the DCNv2 repository."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from fatops.dropin._deform_conv import Convolution

__all__ = ["dcn_v2_backward", "dcn_v2_forward"]


def dcn_v2_psroi_pooling_forward(*arguments: Any, **options: Any) -> NoReturn:
    """An original that loads keeps its own."""
    raise NotImplementedError(
        "fatops provides DCNv2's convolution but not its deformable RoI pooling, which needs a working build of DCNv2"
    )


def dcn_v2_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    deformable_group: int,
) -> Tensor:
    sizes = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
    return Convolution(input, offset, mask, weight, bias, sizes, 1, deformable_group).result()


def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    grad_output: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    deformable_group: int,
) -> list[Tensor]:
    sizes = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
    convolution = Convolution(input, offset, mask, weight, bias, sizes, 1, deformable_group)
    return convolution.gradients(grad_output, "input", "offset", "mask", "weight", "bias")
