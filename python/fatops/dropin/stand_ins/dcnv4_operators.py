"""DCNv4's two operators, each of which takes its positions and weights in one tensor. Both are differentiable."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from fatops import dcnv3, dcnv4, ms_deform_attn
from fatops._for_dropins import as_int, checked_arguments, expect_floats, widened
from fatops.dropin._dcn import window_of


def packed_columns(groups: int, taps: int) -> int:
    """Each group has 2 K offsets and then K weights. The whole is padded to a multiple of 8."""
    return (3 * groups * taps + 7) // 8 * 8


def convolve(
    input: Tensor, offset_mask: Tensor, settings: Sequence[Any], remove_center: Any, softmax: bool = False
) -> Tensor:
    window = window_of(input, settings, remove_center)
    if not softmax:
        return dcnv4(input, offset_mask, *window)
    (height, width), *_, groups, _, removes_center = checked_arguments("dcnv4", input, offset_mask, *window)[2:]
    taps = height * width - removes_center
    offset, logits = offset_mask[..., : 3 * groups * taps].unflatten(3, (groups, 3 * taps)).split([2 * taps, taps], 4)
    return dcnv3(input, offset.flatten(3), widened(logits).softmax(4).flatten(3), *window)


def attend(value: Tensor, shapes: Any, starts: Any, loc_attn: Tensor, points: int) -> Tensor:
    """Each head has 2 L K locations and then L K logits."""
    expect_floats("loc_attn", loc_attn, 4, "[N, Q, M, 3 * L * K]")
    levels, points = len(shapes), as_int("K", points, 1)
    if loc_attn.shape[3] != 3 * levels * points:
        raise ValueError(f"loc_attn must have shape [N, Q, M, {3 * levels * points}], got {list(loc_attn.shape)}")
    locations, logits = loc_attn.split([2 * levels * points, levels * points], 3)
    weights = widened(logits).softmax(3).view(*logits.shape[:3], levels, points)
    return ms_deform_attn(value, shapes, starts, locations.view(*weights.shape, 2), weights)
