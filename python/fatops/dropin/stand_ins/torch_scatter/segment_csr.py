"""Reductions of `indptr[i]:indptr[i + 1]`, along the last axis of `indptr`. A given `out` is overwritten."""

from typing import Optional, Tuple

import torch
from torch import Tensor

from . import _eager, _groups
from .segment_coo import gather_coo


def _segments(indptr: Tensor, length: int) -> Tensor:
    """The segment of each place. Those outside every segment are in one more at the end."""
    size = max(indptr.size(-1) - 1, 0)
    places = torch.arange(length, device=indptr.device).expand(_groups.resized(indptr, indptr.dim() - 1, length))
    index = torch.searchsorted(indptr.long().contiguous(), places.contiguous(), right=True) - 1
    return index.masked_fill_(index < 0, size)


def _layout(src: Tensor, indptr: Tensor) -> Tuple[Tensor, int, int]:
    if not torch.jit.is_scripting():
        _eager.expect_operands(src, "indptr", indptr)
        _eager.expect_pointers(indptr, src.size(indptr.dim() - 1))
    dim = indptr.dim() - 1
    return _segments(indptr, src.size(dim)), dim, max(indptr.size(-1) - 1, 0)


def _trimmed(groups: Tensor, dim: int, out: Optional[Tensor]) -> Tensor:
    return _groups.stored(groups.narrow(dim, 0, groups.size(dim) - 1).contiguous(), out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tensor:
    index, dim, size = _layout(src, indptr)
    return _trimmed(_groups.total(src, index, dim, size + 1), dim, out)


def segment_add_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tensor:
    return segment_sum_csr(src, indptr, out)


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tensor:
    index, dim, size = _layout(src, indptr)
    return _trimmed(_groups.mean(src, index, dim, size + 1), dim, out)


def _extreme(src: Tensor, indptr: Tensor, out: Optional[Tensor], is_max: bool) -> Tuple[Tensor, Tensor]:
    index, dim, size = _layout(src, indptr)
    values, arguments = _groups.extreme(src, index, dim, size + 1, is_max)
    return _trimmed(values, dim, out), _trimmed(arguments, dim, None)


def segment_min_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, False)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, True)


def segment_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None, reduce: str = "sum") -> Tensor:
    if reduce in ("sum", "add"):
        return segment_sum_csr(src, indptr, out)
    if reduce == "mean":
        return segment_mean_csr(src, indptr, out)
    if reduce == "min":
        return segment_min_csr(src, indptr, out)[0]
    if reduce == "max":
        return segment_max_csr(src, indptr, out)[0]
    raise ValueError(_groups.unknown_reduction(reduce))


def gather_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tensor:
    """A place outside every segment gets 0."""
    if not torch.jit.is_scripting():
        _eager.expect_operands(src, "indptr", indptr)
        _eager.expect_pointers(indptr, None)
    dim = indptr.dim() - 1
    if src.size(dim) != max(indptr.size(-1) - 1, 0):
        raise ValueError(f"src must have {indptr.size(-1) - 1} segments along axis {dim}, got {src.size(dim)}")
    length = int(indptr.max()) if indptr.numel() > 0 else 0
    padded = torch.cat([src, src.new_zeros(_groups.resized(src, dim, 1))], dim)
    return gather_coo(padded, _segments(indptr, length if out is None else out.size(dim)), out)
