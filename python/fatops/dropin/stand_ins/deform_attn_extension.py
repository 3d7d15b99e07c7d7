"""fatops in place of the compiled extension of Deformable-DETR and its descendants. `im2col_step` is ignored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops import ms_deform_attn
from fatops._for_dropins import attention_gradients, expect_tensor

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    """The output, with no autograd history."""
    if _lacks_level_starts(value_level_start_index, attention_weights):
        return ms_deform_attn_forward(value, value_spatial_shapes, None, value_level_start_index, sampling_locations)
    arguments = (value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights)
    # Callers are inside an autograd Function, where entering no_grad again would only cost time.
    if not torch.is_grad_enabled():
        return ms_deform_attn(*arguments)
    with torch.no_grad():
        return ms_deform_attn(*arguments)


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
) -> list[Tensor]:
    """The gradients of `value`, `sampling_locations` and `attention_weights`."""
    if _lacks_level_starts(value_level_start_index, grad_output):
        rest = (value_level_start_index, sampling_locations, attention_weights)
        return ms_deform_attn_backward(value, value_spatial_shapes, None, *rest)
    expect_tensor("grad_output", grad_output)
    expect_tensor("value", value)
    arguments = (value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights)
    if not torch.is_grad_enabled():
        return list(attention_gradients(grad_output, *arguments))
    with torch.no_grad():
        return list(attention_gradients(grad_output, *arguments))


def _lacks_level_starts(third: Any, last: Any) -> bool:
    """TrackFormer's extension takes none, so its locations come third and `im2col_step` one place earlier."""
    return isinstance(last, int) and isinstance(third, Tensor) and third.is_floating_point()
