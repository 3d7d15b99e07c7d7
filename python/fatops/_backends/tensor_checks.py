"""Checks for tensors that go to PyTorch's own functions, and so never meet those of the native library."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops._arguments import expect_rank

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def expect_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def expect_floats(name: str, value: Any, rank: int | None = None, axes: str = "") -> None:
    expect_tensor(name, value)
    if value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, got a {value.layout} one")
    if value.dtype not in _FLOATS:
        raise ValueError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")
    if rank is not None:
        expect_rank(name, value, rank, axes)
