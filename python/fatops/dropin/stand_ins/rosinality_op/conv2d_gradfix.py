"""`conv2d_gradfix`, rosinality's and StyleGAN's: PyTorch's convolutions, with their slow cases avoided.

The original kept old versions of PyTorch from computing weight gradients that nobody had asked for. Current ones leave
those out by themselves, so the two flags are only there for the scripts that set them.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import Tensor

from fatops._for_dropins import convolution, image_groups

__all__ = ["conv2d", "conv_transpose2d", "enabled", "no_weight_gradients", "weight_gradients_disabled"]

enabled = False
weight_gradients_disabled = False


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    is_product = groups != 1 and image_groups.is_product(weight, stride, padding)
    if groups == 1 or bias is not None or not image_groups.is_worthwhile(input, weight, groups, at_any_size=is_product):
        return convolution.conv2d(input, weight, bias, stride, padding, dilation, groups)
    return image_groups.conv2d(input, weight, groups, stride, padding, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    if groups == 1 or bias is not None or not image_groups.is_worthwhile(input, weight, groups, transposed=True):
        return convolution.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return image_groups.conv_transpose2d(input, weight, groups, stride, padding, output_padding, 1, dilation)


@contextlib.contextmanager
def no_weight_gradients(disable: bool = True) -> Iterator[None]:
    global weight_gradients_disabled
    before = weight_gradients_disabled
    weight_gradients_disabled = before or bool(disable)
    try:
        yield
    finally:
        weight_gradients_disabled = before
