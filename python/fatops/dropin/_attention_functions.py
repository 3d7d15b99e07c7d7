"""Deformable attention under the signatures of the plain PyTorch functions that `patch` replaces."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor

from fatops import ms_deform_attn
from fatops.dropin._level_views import join_levels


def layer_forward(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Sequence[Sequence[int]],
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """Like transformers, this reads only the list of shapes, which can be checked without waiting for the GPU."""
    return ms_deform_attn(value, value_spatial_shapes_list, None, sampling_locations, attention_weights)


def attend(value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor) -> Tensor:
    return ms_deform_attn(value, value_spatial_shapes, None, sampling_locations, attention_weights)


def attend_either_layout(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: Sequence[Sequence[int]] | None = None,
    grid_sample: Any = None,
) -> Tensor:
    """RF-DETR kept the name of Deformable-DETR's function, but passes [N, M, D, S] and weights with L * P as one axis.

    Its `grid_sample` chooses between ways to do the same bilinear read.
    """
    if attention_weights.ndim == 4:
        value = value.permute(0, 3, 1, 2)
        if sampling_locations.ndim == 5:
            sampling_locations = sampling_locations.unflatten(3, (len(value_spatial_shapes), -1))
        attention_weights = attention_weights.unflatten(3, sampling_locations.shape[3:5])
    return attend(value, value_spatial_shapes_hw or value_spatial_shapes, sampling_locations, attention_weights)


def attend_ragged(
    value: Tensor | Sequence[Tensor],
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
    if method not in ("default", "discrete"):
        raise ValueError(f"method must be 'default' or 'discrete', got {method!r}")
    return ms_deform_attn(
        join_levels(value) if isinstance(value, (tuple, list)) else value,
        value_spatial_shapes,
        None,
        sampling_locations,
        attention_weights,
        points_per_level=num_points_list,
        discrete=method == "discrete",
    )


BY_FOREIGN_NAME: dict[str, Callable[..., Tensor]] = {
    "multi_scale_deformable_attention": attend,  # transformers' Mask2Former and OneFormer
    "multi_scale_deformable_attention_v2": attend_ragged,  # transformers' RT-DETRv2 and D-FINE
    "deformable_attention_core_func": attend,  # RT-DETR
    "deformable_attention_core_func_v2": attend_ragged,  # RT-DETRv2 and D-FINE
    "multi_scale_deformable_attn_pytorch": attend,  # Where mmcv, GroundingDINO and detrex send CPU tensors
    "ms_deform_attn_core_pytorch": attend_either_layout,  # RF-DETR, and where Mask2Former sends CPU tensors
}
