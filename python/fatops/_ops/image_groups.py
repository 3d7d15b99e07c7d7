"""Convolutions of one contiguous array in which each group is an image, as StyleGAN's own modulated ones are.

cuDNN transposes each group to channels last and back, pads odd widths in further passes, and may pick an old kernel.
Here fatops transposes and pads in one pass each way, and each image has an ordinary convolution.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from fatops._backends.tensors import TORCH
from fatops._backends.tracing import are_plain
from fatops._ops import convolution
from fatops._ops.modulation import channels_last, padded
from fatops._ops.modulation_kernels import CHANGE_LAYOUT

_FEWEST_CHANNELS = 16
# Going image by image takes some 110 us more of the CPU's time, which is what limits a generator at small batches.
# On an H200, 4 images of 81 channels at 532 x 532 then take 589 us of the GPU's, against 933.
_FEWEST_IMAGES = 4
_FEWEST_ELEMENTS = 1 << 26


def is_worthwhile(x: Any, weight: Any, groups: Any, transposed: bool = False, at_any_size: bool = False) -> bool:
    """False for wrong arguments too, so that PyTorch words the error."""
    if type(groups) is not int or x is None or weight is None or not are_plain(x, weight) or not x.is_cuda:
        return False
    if x.dtype not in (torch.float16, torch.bfloat16) or weight.dtype != x.dtype or convolution.is_autocasting(x):
        return False
    if x.ndim != 4 or weight.ndim != 4 or len(x) != 1 or not x.is_contiguous() or weight.numel() * x.numel() == 0:
        return False
    if (
        groups < 2
        or len(weight) % groups != 0
        or x.shape[1] != (len(weight) if transposed else weight.shape[1] * groups)
    ):
        return False
    is_large = groups >= _FEWEST_IMAGES and x.numel() >= _FEWEST_ELEMENTS
    return x.shape[1] >= groups * _FEWEST_CHANNELS and (is_large or at_any_size)


def is_product(weight: Any, stride: Any, padding: Any) -> bool:
    """Whether a batched matrix product should do. cuBLAS would sum a weight's gradient over all pixels in one block."""
    if not isinstance(weight, Tensor) or weight.shape[2:] != (1, 1) or TORCH.wants_gradient(weight):
        return False
    return stride in (1, (1, 1), [1, 1]) and padding in (0, (0, 0), [0, 0])


def conv2d(x: Tensor, weight: Tensor, groups: int, stride: Any, padding: Any, dilation: Any) -> Tensor:
    if is_product(weight, stride, padding):
        # A matrix product takes the planes as they lie. cuBLAS is slow unless the weight's lines are aligned: for 406
        # channels to 256 on an H200, it takes 743 us by rows and 257 by columns.
        outputs, inputs = len(weight) // groups, weight.shape[1]
        matrices = weight.reshape(groups, outputs, inputs)
        if inputs % 8 != 0 and outputs % 8 == 0:
            matrices = matrices.transpose(1, 2).contiguous().transpose(1, 2)
        return torch.bmm(matrices, x.view(groups, inputs, -1)).view(1, -1, *x.shape[2:])
    return _by_image(convolution.conv2d, x, weight, groups, len(weight) // groups, stride, padding, dilation)


def conv_transpose2d(x: Tensor, weight: Tensor, groups: int, *geometry: Any) -> Tensor:
    return _by_image(convolution.conv_transpose2d, x, weight, groups, weight.shape[1], *geometry)


def _by_image(
    convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, groups: int, outputs: int, *geometry: Any
) -> Tensor:
    first, (second, height, width) = len(weight) // groups, weight.shape[1:]
    weights = weight.reshape(groups, first, second, height, width)
    if (padded(first), padded(second)) != (first, second):
        weights = functional.pad(weights, [0, 0, 0, 0, 0, padded(second) - second, 0, padded(first) - first])
    kernels = channels_last(weights.flatten(0, 1)).chunk(groups)
    images = _Interleave.apply(x.view(groups, -1, *x.shape[2:]), padded(x.shape[1] // groups))
    return _Separate.apply(outputs, *(convolve(image, own, None, *geometry) for image, own in zip(images, kernels)))


class _Interleave(torch.autograd.Function):
    """[N, C, H, W] to N images with their channels last, and filled up with zeros. `_Separate` is its adjoint."""

    @staticmethod
    def forward(ctx: Any, planes: Tensor, channels: int) -> tuple[Tensor, ...]:
        ctx.shape = planes.shape
        return CHANGE_LAYOUT(planes, channels, True).split(1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if not convolution.are_ordinary(*grads):
            return torch.cat(grads)[:, : ctx.shape[1]], None
        return _Separate.apply(ctx.shape[1], *grads).view(ctx.shape), None


class _Separate(torch.autograd.Function):
    """The first `channels` of each of N images, as one contiguous [1, N * channels, H, W]."""

    @staticmethod
    def forward(ctx: Any, channels: int, *images: Tensor) -> Tensor:
        _, ctx.channels, height, width = images[0].shape
        ctx.shape = (len(images), channels, height, width)
        planes = images[0].new_empty(1, len(images) * channels, height, width)
        for image, own in zip(images, planes.split(channels, 1)):
            TORCH.run_into(CHANGE_LAYOUT, (image,), (own,))
        return planes

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if not convolution.are_ordinary(grad):
            return (
                None,
                *functional.pad(grad.reshape(ctx.shape), [0, 0, 0, 0, 0, ctx.channels - ctx.shape[1]]).split(1),
            )
        return (None, *_Interleave.apply(grad.reshape(ctx.shape), ctx.channels))
