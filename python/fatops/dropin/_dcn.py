"""The arguments that every DCNv3 and DCNv4 extension has."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from fatops._for_dropins import as_int, expect_floats
from fatops.dropin._buffers import expect_shape


def window_of(input: Tensor, settings: Sequence[Any], remove_center: Any = 0) -> tuple[Any, ...]:
    """The arguments that follow the tensors in `fatops.dcnv3` and `fatops.dcnv4`.

    Args:
        settings: `kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, group, group_channels,
            offset_scale`, in the order that every extension has them.
    """
    expect_floats("input", input, 4, "[N, H, W, group * group_channels]")
    groups = as_int("group", settings[8], 1)
    expect_shape("input", input, (*input.shape[:3], groups * as_int("group_channels", settings[9], 1)))
    removes_center = as_int("remove_center", remove_center, 0, 1) == 1
    return settings[0:2], settings[2:4], settings[4:6], settings[6:8], groups, settings[10], removes_center


def expect_count(function: str, arguments: Sequence[Any], after: str, *counts: int) -> None:
    if len(arguments) not in counts:
        raise TypeError(
            f"after its first tensors, {function} takes kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, "
            f"dilation_h, dilation_w, group, group_channels, offset_scale, {after}; got {len(arguments)} arguments"
        )
