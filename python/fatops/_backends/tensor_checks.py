"""Checks for tensors that go to PyTorch's own functions, and so never meet those of the native library."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fatops._arguments import expect_rank


def expect_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def expect_floats(name: str, value: Any, rank: int | None = None, axes: str = "") -> None:
    expect_tensor(name, value)
    if not value.is_floating_point():
        raise ValueError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")
    if rank is not None:
        expect_rank(name, value, rank, axes)
