"""Helpers for arguments and for loaders."""

from __future__ import annotations

from typing import Any

from fatops._for_dropins import as_ints

__all__ = ["make_ntuple"]


def make_ntuple(x: Any, ndim: int) -> tuple[int, ...]:
    return tuple(as_ints("a size or a stride", x.flatten().tolist() if getattr(x, "ndim", 0) else x, ndim))
