"""Fast operators for NumPy, CuPy and PyTorch arrays, on any NVIDIA GPU from sm_50 to sm_120 or on the CPU.

Importing this needs only NumPy, and never initialises CUDA.
"""

from fatops import _native, dropin
from fatops._backends.fallback import FallbackWarning
from fatops._coordinates import CoordinateMap, KernelMap
from fatops._images import OPERATORS, ImageReport, cuda_device_count, selected_image
from fatops._native import NoImageError
from fatops._offsets import kernel_offsets
from fatops._ops import normalize_rows as _normalize_rows  # noqa: F401 (fatops.sparse calls these two)
from fatops._ops import reduce_rows as _reduce_rows  # noqa: F401
from fatops._ops.bias_act import bias_act
from fatops._ops.boxes import box_overlap, nms, points_in_boxes, points_in_boxes_mask
from fatops._ops.correlation import correlation
from fatops._ops.dcn import dcnv3, dcnv4
from fatops._ops.deform_attn import ms_deform_attn, ms_deform_attn_fused
from fatops._ops.deform_conv import deform_conv2d
from fatops._ops.filter_interpolation import filter_interpolation
from fatops._ops.filtered_lrelu import filtered_lrelu
from fatops._ops.flow_projection import flow_projection
from fatops._ops.modulated_conv2d import modulated_conv2d
from fatops._ops.points import ball_query, furthest_point_sample
from fatops._ops.sparse_conv import sparse_conv
from fatops._ops.upfirdn2d import downsample2d, filter2d, setup_filter, upfirdn2d, upsample2d

__version__ = _native.version()

__all__ = [
    "OPERATORS",
    "CoordinateMap",
    "FallbackWarning",
    "ImageReport",
    "KernelMap",
    "NoImageError",
    "ball_query",
    "bias_act",
    "box_overlap",
    "correlation",
    "cuda_device_count",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "downsample2d",
    "dropin",
    "filter2d",
    "filter_interpolation",
    "filtered_lrelu",
    "flow_projection",
    "furthest_point_sample",
    "kernel_offsets",
    "modulated_conv2d",
    "ms_deform_attn",
    "ms_deform_attn_fused",
    "nms",
    "points_in_boxes",
    "points_in_boxes_mask",
    "selected_image",
    "setup_filter",
    "sparse_conv",
    "upfirdn2d",
    "upsample2d",
]
