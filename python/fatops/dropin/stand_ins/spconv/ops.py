"""The shapes of layers' outputs."""

from __future__ import annotations

from typing import Sequence

from .core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    axes = zip(input_size, kernel_size, stride, padding, dilation)
    return [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, output_padding: Sizes
) -> list[int]:
    """As in the original, the dilation does not count."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding)
    return [(size - 1) * s - 2 * p + k + extra for size, k, s, p, extra in axes]
