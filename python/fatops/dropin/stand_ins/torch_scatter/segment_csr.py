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


def _reduce(src: Tensor, indptr: Tensor, out: Optional[Tensor], reduction: str) -> Tuple[Tensor, Tensor]:
    """The second result means something only for an extreme."""
    if not torch.jit.is_scripting():
        _eager.expect_operands(src, "indptr", indptr)
        _eager.expect_pointers(indptr, src.size(indptr.dim() - 1))
        if _eager.suits_segments(src, indptr):
            values, arguments = _eager.segment_rows(src, indptr, reduction)
            return _groups.stored(values, out), arguments
    dim, size = indptr.dim() - 1, max(indptr.size(-1) - 1, 0)
    index = _segments(indptr, src.size(dim))
    arguments = index
    if reduction == "sum":
        values = _groups.total(src, index, dim, size + 1)
    elif reduction == "mean":
        values = _groups.mean(src, index, dim, size + 1)
    else:
        values, arguments = _groups.extreme(src, index, dim, size + 1, reduction == "max")
        arguments = arguments.narrow(dim, 0, size).contiguous()
    return _groups.stored(values.narrow(dim, 0, size).contiguous(), out), arguments


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tensor:
    return _reduce(src, indptr, out, "sum")[0]


def segment_add_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tensor:
    return _reduce(src, indptr, out, "sum")[0]


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tensor:
    return _reduce(src, indptr, out, "mean")[0]


def segment_min_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tuple[Tensor, Tensor]:
    return _reduce(src, indptr, out, "min")


def segment_max_csr(src: Tensor, indptr: Tensor, out: Optional[Tensor] = None) -> Tuple[Tensor, Tensor]:
    return _reduce(src, indptr, out, "max")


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
