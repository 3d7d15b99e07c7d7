"""Lets projects import `detectron2._C` where it was not built. An original that loads keeps all of its functions."""

from __future__ import annotations

__all__: list[str] = []


def get_compiler_version() -> str:
    """detectron2 logs this and the next two as it starts."""
    return "n/a"


get_cuda_version = get_compiler_version


def has_cuda() -> bool:
    return False
