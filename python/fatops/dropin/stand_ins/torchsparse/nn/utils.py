"""A kernel's offsets, and functions of the features."""

from __future__ import annotations

import itertools
from typing import Any, Callable

import torch

from fatops._for_dropins import as_int, as_ints

from ..tensor import SparseTensor, expect_sparse
from ..utils import make_ntuple

__all__ = ["fapply", "get_kernel_offsets"]


def fapply(input: SparseTensor, fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> SparseTensor:
    expect_sparse(input)
    return input._with(fn(input.feats, *args, **kwargs))


def volume_of(kernel_size: tuple[int, ...]) -> int:
    x, y, z = as_ints("kernel_size", kernel_size, 3, 1)
    return as_int("the product of kernel_size", x * y * z, 1, 2**20)


def offsets_of(size: tuple[int, ...]) -> list[tuple[int, ...]]:
    """In the order of the weights: x varies fastest if their number is odd, and otherwise z."""
    axes = [range(-((k - 1) // 2), k // 2 + 1) for k in size]
    if volume_of(size) % 2:
        return [offset[::-1] for offset in itertools.product(*axes[::-1])]
    return list(itertools.product(*axes))


def get_kernel_offsets(size: Any, stride: Any = 1, dilation: Any = 1, device: Any = "cpu") -> torch.Tensor:
    """int32 [K, 3]."""
    steps = [a * b for a, b in zip(make_ntuple(stride, 3), make_ntuple(dilation, 3))]
    rows = [[value * step for value, step in zip(offset, steps)] for offset in offsets_of(make_ntuple(size, 3))]
    return torch.tensor(rows, dtype=torch.int32, device=device)
