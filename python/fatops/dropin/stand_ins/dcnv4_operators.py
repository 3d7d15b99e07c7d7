"""DCNv4's two operators, each of which takes its positions and weights in one tensor. Both are differentiable."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from fatops import ms_deform_attn
from fatops._for_dropins import as_int, expect_floats, widened
from fatops.dropin._dcn import Window


def packed_columns(groups: int, taps: int) -> int:
    """Each group has 2 K offsets and then K weights. The whole is padded to a multiple of 8."""
    return (3 * groups * taps + 7) // 8 * 8


def convolve(
    input: Tensor, offset_mask: Tensor, settings: Sequence[Any], remove_center: Any, softmax: bool = False
) -> Tensor:
    window = Window(input, settings, remove_center)
    groups, taps = window.groups, window.taps
    window.expect_per_pixel("offset_mask", offset_mask, packed_columns(groups, taps))
    packed = offset_mask[..., : 3 * groups * taps].view(*offset_mask.shape[:3], groups, 3 * taps)
    offset, mask = packed.split([2 * taps, taps], 4)
    return window.output(offset, widened(mask).softmax(4) if softmax else mask)


def attend(value: Tensor, shapes: Any, starts: Any, loc_attn: Tensor, points: int) -> Tensor:
    """Each head has 2 L K locations and then L K logits."""
    expect_floats("loc_attn", loc_attn, 4, "[N, Q, M, 3 * L * K]")
    levels, points = len(shapes), as_int("K", points, 1)
    if loc_attn.shape[3] != 3 * levels * points:
        raise ValueError(f"loc_attn must have shape [N, Q, M, {3 * levels * points}], got {list(loc_attn.shape)}")
    locations, logits = loc_attn.split([2 * levels * points, levels * points], 3)
    weights = widened(logits).softmax(3).view(*logits.shape[:3], levels, points)
    return ms_deform_attn(value, shapes, starts, locations.view(*weights.shape, 2), weights)
