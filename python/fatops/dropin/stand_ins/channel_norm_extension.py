"""fatops in place of FlowNet2's `channelnorm_cuda`, the L2 norm over channels. Like it, this ignores `norm_deg`."""

from __future__ import annotations

import torch
from torch import Tensor

from fatops._for_dropins import expect_floats, widened
from fatops.dropin._buffers import expect_shape, fill

__all__ = ["backward", "forward"]


def forward(x: Tensor, output: Tensor, norm_deg: int) -> int:
    expect_floats("x", x, 4, "[N, C, H, W]")
    fill("output", output, torch.linalg.vector_norm(widened(x), dim=1, keepdim=True))
    return 1


def backward(x: Tensor, output: Tensor, grad_output: Tensor, grad_x: Tensor, norm_deg: int) -> int:
    expect_floats("x", x, 4, "[N, C, H, W]")
    for name, tensor in (("output", output), ("grad_output", grad_output)):
        expect_shape(name, tensor, (len(x), 1, *x.shape[2:]))
    fill("grad_x", grad_x, grad_output * (x / (widened(output) + 1e-9)))
    return 1
