"""D-FINE splits its values into one view [N, M, D, H * W] for each level. This puts them back together."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from fatops._for_dropins import is_tracing


def join_levels(levels: Sequence[Tensor]) -> Tensor:
    """[N, S, M, D]: the tensor that `levels` were cut from if there is one, and else a copy."""
    if not levels or not all(isinstance(level, Tensor) and level.ndim == 4 for level in levels):
        got = [list(level.shape) if isinstance(level, Tensor) else type(level).__name__ for level in levels]
        raise ValueError(f"value must be a tensor, or one tensor [N, M, D, H * W] for each level, got {got}")
    # A tracer has no addresses to compare, or would keep the answer for other inputs.
    whole = None if is_tracing() else _find_whole(levels)
    if whole is not None:
        return whole
    if any(level.shape[:3] != levels[0].shape[:3] for level in levels):
        raise ValueError(f"value's levels must agree in N, M and D, got {[list(level.shape) for level in levels]}")
    return torch.cat([level.permute(0, 3, 1, 2) for level in levels], dim=1)


def _find_whole(levels: Sequence[Tensor]) -> Tensor | None:
    first = levels[0]
    batch, heads, channels, _ = first.shape
    pixels = sum(level.shape[3] for level in levels)
    shape = (batch, pixels, heads, channels)
    if type(first) is not Tensor or not _lie_end_to_end(levels):
        return None
    if not (torch.is_grad_enabled() and any(level.requires_grad for level in levels)):
        return first.as_strided(shape, [first.stride(axis) for axis in (0, 3, 1, 2)])
    # Stretching the first view would lose the other levels' gradients, so they have to go to the views' base.
    base = first._base
    if base is None or not base.requires_grad or any(level._base is not base or level.is_leaf for level in levels):
        return None
    if base.dtype != first.dtype or base.numel() != batch * pixels * heads * channels or not base.is_contiguous():
        return None
    whole = base.view(shape)
    strides = whole.permute(0, 2, 3, 1).stride()
    same_layout = all(size == 1 or ours == its for size, ours, its in zip(first.shape[:3], strides, first.stride()))
    return whole if same_layout and first.stride(3) == strides[3] and whole.data_ptr() == first.data_ptr() else None


def _lie_end_to_end(levels: Sequence[Tensor]) -> bool:
    first = levels[0]
    layout = (first.shape[:3], first.stride(), first.dtype, _storage_address(first))
    offset = first.storage_offset()
    for level in levels:
        if (level.shape[:3], level.stride(), level.dtype, _storage_address(level)) != layout:
            return False
        if level.storage_offset() != offset:
            return False
        offset += level.shape[3] * level.stride(3)
    return True


def _storage_address(tensor: Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
