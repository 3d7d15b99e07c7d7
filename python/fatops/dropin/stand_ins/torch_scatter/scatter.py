"""Reductions by an index in any order. A given `out` takes part in them."""

from typing import Optional, Tuple

import torch
from torch import Tensor

from . import _groups
from .utils import broadcast


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Optional[Tensor] = None, dim_size: Optional[int] = None
) -> Tensor:
    index, dim, size = _groups.layout(src, index, dim, out, dim_size)
    sums = _groups.total(src, index, dim, size)
    return sums if out is None else out.add_(sums)


def scatter_add(
    src: Tensor, index: Tensor, dim: int = -1, out: Optional[Tensor] = None, dim_size: Optional[int] = None
) -> Tensor:
    return scatter_sum(src, index, dim, out, dim_size)


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Optional[Tensor] = None, dim_size: Optional[int] = None
) -> Tensor:
    index, dim, size = _groups.layout(src, index, dim, out, dim_size)
    ones = src.new_ones(_groups.resized(src, dim, size))
    products = ones.scatter_reduce(dim, broadcast(index, src, dim), src, "prod")
    return products if out is None else out.mul_(products)


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Optional[Tensor] = None, dim_size: Optional[int] = None
) -> Tensor:
    index, dim, size = _groups.layout(src, index, dim, out, dim_size)
    if out is None:
        return _groups.mean(src, index, dim, size)
    sums = out + _groups.total(src, index, dim, size)
    return _groups.stored(_groups.divided(sums, _groups.counts(src, index, dim, size)), out)


def _extreme(
    src: Tensor, index: Tensor, dim: int, out: Optional[Tensor], dim_size: Optional[int], is_max: bool
) -> Tuple[Tensor, Tensor]:
    index, dim, size = _groups.layout(src, index, dim, out, dim_size)
    values, arguments = _groups.extreme(src, index, dim, size, is_max)
    if out is None:
        return values, arguments
    wins = (arguments < src.size(dim)) & ((values > out if is_max else values < out) | values.isnan())
    return _groups.stored(torch.where(wins, values, out), out), arguments.masked_fill(~wins, src.size(dim))


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Optional[Tensor] = None, dim_size: Optional[int] = None
) -> Tuple[Tensor, Tensor]:
    return _extreme(src, index, dim, out, dim_size, False)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Optional[Tensor] = None, dim_size: Optional[int] = None
) -> Tuple[Tensor, Tensor]:
    return _extreme(src, index, dim, out, dim_size, True)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    reduce: str = "sum",
) -> Tensor:
    if reduce in ("sum", "add"):
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    if reduce == "min":
        return scatter_min(src, index, dim, out, dim_size)[0]
    if reduce == "max":
        return scatter_max(src, index, dim, out, dim_size)[0]
    raise ValueError(_groups.unknown_reduction(reduce))
