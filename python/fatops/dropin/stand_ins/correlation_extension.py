"""fatops in place of the `correlation_cuda` of FlowNet2 and DAIN.

Results arrive empty and are resized. The scratch tensors and `corr_multiply` are ignored, and 1 means success.
"""

from __future__ import annotations

from torch import Tensor

from fatops._for_dropins import run_into

__all__ = ["backward", "forward"]


def forward(
    a: Tensor,
    b: Tensor,
    scratch1: Tensor,
    scratch2: Tensor,
    output: Tensor,
    pad_size: int,
    kernel_size: int,
    max_displacement: int,
    stride1: int,
    stride2: int,
    corr_multiply: int,
) -> int:
    geometry = (max_displacement, kernel_size, stride1, stride2, pad_size)
    run_into("correlation", (a, b, *geometry), output, resize=True)
    return 1


def backward(
    a: Tensor,
    b: Tensor,
    scratch1: Tensor,
    scratch2: Tensor,
    grad_output: Tensor,
    grad_a: Tensor,
    grad_b: Tensor,
    pad_size: int,
    kernel_size: int,
    max_displacement: int,
    stride1: int,
    stride2: int,
    corr_multiply: int,
) -> int:
    geometry = (max_displacement, kernel_size, stride1, stride2, pad_size)
    run_into("correlation_backward", (grad_output, a, b, *geometry), grad_a, grad_b, resize=True)
    return 1
