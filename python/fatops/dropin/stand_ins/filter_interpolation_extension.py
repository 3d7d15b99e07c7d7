"""fatops in place of DAIN's `filterinterpolation_cuda`. Each name takes tensors on either device."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fatops._for_dropins import run_into


def _square_part(filter: Any) -> Any:
    """The original ignores the channels beyond the last square number."""
    if not isinstance(filter, Tensor) or filter.ndim != 4:
        return filter
    taps = int(filter.shape[1] ** 0.5) ** 2
    return filter if taps == filter.shape[1] else filter[:, :taps]


def _forward(image: Tensor, flow: Tensor, filter: Tensor, output: Tensor) -> int:
    run_into("filter_interpolation", (image, flow, _square_part(filter)), output)
    return 0


def _backward(
    image: Tensor,
    flow: Tensor,
    filter: Tensor,
    grad_output: Tensor,
    grad_image: Tensor,
    grad_flow: Tensor,
    grad_filter: Tensor,
) -> int:
    inputs = (grad_output, image, flow, _square_part(filter))
    run_into("filter_interpolation_backward", inputs, grad_image, grad_flow, _square_part(grad_filter))
    return 0


FilterInterpolationLayer_gpu_forward = FilterInterpolationLayer_cpu_forward = _forward
FilterInterpolationLayer_gpu_backward = FilterInterpolationLayer_cpu_backward = _backward
