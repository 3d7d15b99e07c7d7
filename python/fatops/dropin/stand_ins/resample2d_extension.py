"""fatops in place of FlowNet2's `resample2d_cuda`, which reads an image at (x, y) + flow, clamped to the image."""

from __future__ import annotations

import torch
from torch import Tensor

from fatops._for_dropins import expect_floats, widened
from fatops.dropin._buffers import expect_beside, expect_shape, fill
from fatops.dropin._sampling import clamped_corners, gradients_of

__all__ = ["backward", "forward"]


def forward(image: Tensor, flow: Tensor, output: Tensor, kernel_size: int, bilinear: bool = True) -> int:
    _check(image, flow, kernel_size)
    fill("output", output, _resample(image.detach(), flow.detach(), bilinear))
    return 1


def backward(
    image: Tensor,
    flow: Tensor,
    grad_output: Tensor,
    grad_image: Tensor,
    grad_flow: Tensor,
    kernel_size: int,
    bilinear: bool = True,
) -> int:
    _check(image, flow, kernel_size)
    for_image, for_flow = gradients_of(lambda *both: _resample(both[0], both[1], bilinear), (image, flow), grad_output)
    fill("grad_image", grad_image, for_image)
    fill("grad_flow", grad_flow, for_flow)
    return 1


def _check(image: Tensor, flow: Tensor, kernel_size: int) -> None:
    expect_floats("image", image, 4, "[N, C, H, W]")
    expect_floats("flow", flow)
    expect_shape("flow", flow, (image.shape[0], 2, *image.shape[2:]))
    expect_beside("flow", flow, "image", image)
    if kernel_size != 1:
        raise ValueError(f"kernel_size must be 1, got {kernel_size!r}")


def _resample(image: Tensor, flow: Tensor, bilinear: bool) -> Tensor:
    """It works in pixels: `grid_sample` would round a whole position into the cell before it, with another slope."""
    _, channels, height, width = image.shape
    image, flow = widened(image), widened(flow)
    x = flow[:, 0] + torch.arange(width, device=flow.device)
    y = flow[:, 1] + torch.arange(height, device=flow.device)[:, None]
    if not bilinear:
        x, y = (x.detach() + 0.5).floor(), (y.detach() + 0.5).floor()
    pixels, shares = clamped_corners(y, x, height, width)
    if not bilinear:
        pixels, shares = pixels[..., :1], shares[..., :1]
    corners = image.flatten(2).gather(2, pixels.flatten(1)[:, None].expand(-1, channels, -1))
    return (corners.view(*image.shape, pixels.shape[-1]) * shares[:, None]).sum(-1)
