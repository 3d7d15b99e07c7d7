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
    expect_tensor("grad_output", grad_output)
    expect_tensor("value", value)
    arguments = (value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights)
    if not torch.is_grad_enabled():
        return list(attention_gradients(grad_output, *arguments))
    with torch.no_grad():
        return list(attention_gradients(grad_output, *arguments))
