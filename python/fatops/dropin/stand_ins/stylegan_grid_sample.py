"""StyleGAN's `torch_utils.ops.grid_sample_gradfix`: PyTorch's `grid_sample`, with the second derivative that R1 needs.

Sampling is linear in the image, so it and its gradient for the image are each other's derivative.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops._for_dropins import expect_floats, is_transforming

__all__ = ["enabled", "grid_sample"]

enabled = False
"""Training scripts set this. It changes nothing: EG3D's leaves it off, and would fail on R1 with augmentation."""

_BILINEAR, _ZEROS = 0, 0


def grid_sample(input: Tensor, grid: Tensor) -> Tensor:
    """Bilinear, with zeros outside the image and `align_corners=False`."""
    expect_floats("input", input, 4, "[N, C, H, W]")
    expect_floats("grid", grid, 4, "[N, height, width, 2]")
    if is_transforming():
        return torch.nn.functional.grid_sample(input, grid, "bilinear", "zeros", align_corners=False)
    return _Sample.apply(input, grid)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(image, grid)
        return torch.nn.functional.grid_sample(image, grid, "bilinear", "zeros", align_corners=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # Autocast may have widened them inside `forward`.
        image, grid = (tensor.to(grad.dtype) for tensor in ctx.saved_tensors)
        return _Gradients.apply(grad, image, grid, list(ctx.needs_input_grad))


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, image: Tensor, grid: Tensor, wanted: list[bool]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad if ctx.needs_input_grad[2] else None, grid)
        gradients = torch.ops.aten.grid_sampler_2d_backward(grad, image, grid, _BILINEAR, _ZEROS, False, wanted)
        return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted))

    @staticmethod
    def backward(ctx: Any, on_image: Tensor | None, on_grid: Tensor | None) -> Any:
        if on_grid is not None:
            raise RuntimeError("grid_sample_gradfix.grid_sample cannot differentiate its gradient for grid")
        if on_image is None:
            return None, None, None, None
        grad, grid = ctx.saved_tensors
        of_grid = None if grad is None else _Gradients.apply(grad, on_image, grid, [False, True])[1]
        return _Sample.apply(on_image, grid), None, of_grid, None
