"""BasicSR's function, which is an early version of rosinality's."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from fatops.dropin.stand_ins.rosinality_op.upfirdn2d import upfirdn2d as _with_any_padding

__all__ = ["upfirdn2d"]


def upfirdn2d(input: Tensor, kernel: Tensor, up: Any = 1, down: Any = 1, pad: Sequence[int] = (0, 0)) -> Tensor:
    """`pad` is (before, after) for both axes. Like the original, this reads no more of it."""
    return _with_any_padding(input, kernel, up, down, pad[:2] if isinstance(pad, (tuple, list)) else pad)
