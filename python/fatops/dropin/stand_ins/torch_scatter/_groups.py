"""The reductions that scatters and segments share. Each index is int64 and in range, and each `dim` is at least 0."""

# TorchScript skips a branch only if `is_scripting` is its whole condition.
# ruff: noqa: SIM102

from typing import List, Optional, Tuple

import torch
from torch import Tensor

from . import _eager
from .utils import broadcast


def resized(src: Tensor, dim: int, size: int) -> List[int]:
    shape = list(src.shape)
    shape[dim] = size
    return shape


def layout(src: Tensor, index: Tensor, dim: int, out: Optional[Tensor], size: Optional[int]) -> Tuple[Tensor, int, int]:
    """The index, the axis and the number of groups, in the form that the reductions take."""
    if not torch.jit.is_scripting():
        _eager.expect_operands(src, "index", index)
    if dim < -src.dim() or dim >= src.dim():
        raise IndexError(f"dim must be between {-src.dim()} and {src.dim() - 1}, got {dim}")
    if out is not None:
        size = out.size(dim)
    if not torch.jit.is_scripting():
        size = _eager.checked_size(index, size)
    if size is None:
        size = int(index.max()) + 1 if index.numel() > 0 else 0
    return index.long(), dim % src.dim(), size


def total(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    if not torch.jit.is_scripting():
        if _eager.suits_scatter(src, index, dim):
            return _eager.scatter_rows(src, index, size, "sum")[0]
    return src.new_zeros(resized(src, dim, size)).scatter_add_(dim, broadcast(index, src, dim), src)


def counts(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """In a shape that broadcasts over the groups."""
    spread = broadcast(index, src, dim)
    for axis in range(src.dim()):
        if axis != dim and spread.stride(axis) == 0 and spread.size(axis) > 1:
            spread = spread.narrow(axis, 0, 1)
    return spread.new_zeros(resized(spread, dim, size)).scatter_add_(dim, spread, torch.ones_like(spread))


def divided(sums: Tensor, divisors: Tensor) -> Tensor:
    if not sums.is_floating_point():
        return torch.div(sums, divisors.clamp(min=1), rounding_mode="floor").to(sums.dtype)
    # A 16-bit type would round the counts.
    return (sums / divisors.clamp(min=1).to(torch.promote_types(sums.dtype, torch.float32))).to(sums.dtype)


def mean(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    if not torch.jit.is_scripting():
        if _eager.suits_scatter(src, index, dim):
            return _eager.scatter_rows(src, index, size, "mean")[0]
    return divided(total(src, index, dim, size), counts(src, index, dim, size))


def _arguments(src: Tensor, index: Tensor, dim: int, size: int, is_max: bool) -> Tensor:
    src, index, shape, length = src.detach(), broadcast(index, src, dim), resized(src, dim, size), src.size(dim)
    best = src.new_zeros(shape).scatter_reduce_(dim, index, src, "amax" if is_max else "amin", include_self=False)
    places = broadcast(torch.arange(length, device=src.device), src, dim)
    places = places.masked_fill((src != best.gather(dim, index)) & ~src.isnan(), length)
    return index.new_full(shape, length).scatter_reduce_(dim, index, places, "amin")


def extreme(src: Tensor, index: Tensor, dim: int, size: int, is_max: bool) -> Tuple[Tensor, Tensor]:
    """The first place wins a tie and takes the whole gradient. NaN beats every number."""
    if not torch.jit.is_scripting():
        if _eager.suits_scatter(src, index, dim):
            return _eager.scatter_rows(src, index, size, "max" if is_max else "min")
    arguments, length = _arguments(src, index, dim, size, is_max), src.size(dim)
    if length == 0:
        return total(src, index, dim, size), arguments
    return src.gather(dim, arguments.clamp(max=length - 1)).masked_fill(arguments == length, 0), arguments


def stored(values: Tensor, out: Optional[Tensor]) -> Tensor:
    if out is None:
        return values
    if out.shape != values.shape:
        raise ValueError(f"out must have shape {list(values.shape)}, got {list(out.shape)}")
    return out.copy_(values)


def unknown_reduction(reduce: str) -> str:
    return f"reduce must be sum, add, mean, min or max, or for scatter also mul, got '{reduce}'"
