"""upfirdn2d as rosinality names it."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

import fatops

__all__ = ["upfirdn2d"]


def upfirdn2d(input: Tensor, kernel: Tensor, up: Any = 1, down: Any = 1, pad: Sequence[int] = (0, 0)) -> Tensor:
    """`pad` is (left, right, top, bottom), or (before, after) for both axes where StyleGAN's pair is (x, y)."""
    count = len(pad) if hasattr(pad, "__len__") and getattr(pad, "ndim", 1) == 1 else None
    if count not in (2, 4):
        raise ValueError(f"pad must be (before, after) or (left, right, top, bottom), got {pad!r}")
    return fatops.upfirdn2d(input, kernel, up, down, (*pad, *pad) if count == 2 else pad)
