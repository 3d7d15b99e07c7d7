"""fatops in place of the deformable attention and convolutions, and the detection operators, of `mmcv._ext`.

An original that loads keeps the names outside `__all__`: those that are plain PyTorch here, and before mmcv 2, when
their arguments had other meanings, the 3-D ones too.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from fatops._for_dropins import expect_tensor
from fatops.dropin.stand_ins import deform_attn_extension, deform_conv_extension, mmcv_geometry
from fatops.dropin.stand_ins.deform_attn_extension import ms_deform_attn_forward
from fatops.dropin.stand_ins.deform_conv_extension import *  # noqa: F403
from fatops.dropin.stand_ins.mmcv_correlation import correlation_backward, correlation_forward  # noqa: F401
from fatops.dropin.stand_ins.mmcv_focal_loss import (  # noqa: F401
    sigmoid_focal_loss_backward,
    sigmoid_focal_loss_forward,
    softmax_focal_loss_backward,
    softmax_focal_loss_forward,
)
from fatops.dropin.stand_ins.mmcv_geometry import *  # noqa: F403
from fatops.dropin.stand_ins.mmcv_polygons import diff_iou_rotated_sort_vertices_forward  # noqa: F401
from fatops.dropin.stand_ins.mmcv_roi_align import roi_align_backward, roi_align_forward  # noqa: F401
from fatops.dropin.stand_ins.mmcv_upright_boxes import bbox_overlaps, nms_match, softnms  # noqa: F401

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward", "nms"]  # noqa: F405
__all__ += deform_conv_extension.__all__
if getattr(sys.modules.get("mmcv"), "__version__", "").startswith("2."):
    __all__ += mmcv_geometry.__all__


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int = 64,
) -> None:
    """Adds to `grad_value`, and overwrites `grad_sampling_loc` and `grad_attn_weight`."""
    for_value, for_locations, for_weights = deform_attn_extension.ms_deform_attn_backward(
        value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights, grad_output
    )
    _expect_like("grad_value", grad_value, for_value)
    _expect_like("grad_sampling_loc", grad_sampling_loc, for_locations)
    _expect_like("grad_attn_weight", grad_attn_weight, for_weights)
    grad_value.add_(for_value)
    grad_sampling_loc.copy_(for_locations)
    grad_attn_weight.copy_(for_weights)


def get_compiler_version() -> str:
    """What mmcv's `collect_env` reports when it has no extension. An original that loads gives its own answer."""
    return "n/a"


get_compiling_cuda_version = get_compiler_version


def _expect_like(name: str, buffer: Tensor, gradient: Tensor) -> None:
    """`copy_` would broadcast, cross devices and round to integers without a word."""
    expect_tensor(name, buffer)
    if buffer.shape != gradient.shape or buffer.device != gradient.device or not buffer.is_floating_point():
        raise ValueError(
            f"{name} must be a floating-point tensor of shape {list(gradient.shape)} on {gradient.device}, "
            f"got {buffer.dtype} of shape {list(buffer.shape)} on {buffer.device}"
        )
