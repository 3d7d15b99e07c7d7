"""Functions of each group that take several reductions."""

from typing import Optional, Tuple

import torch
from torch import Tensor

from . import _groups
from .utils import broadcast


def _below_peaks(src: Tensor, index: Tensor, dim: int, size: int) -> Tuple[Tensor, Tensor]:
    """`src` less its group's maximum, which keeps the exponentials finite, and those maxima."""
    if not src.is_floating_point():
        raise ValueError("src must be floating-point, got integers")
    peaks = _groups.extreme(src.detach(), index, dim, size, True)[0]
    peaks = peaks.masked_fill(peaks.isinf(), 0)
    return src - peaks.gather(dim, broadcast(index, src, dim)), peaks


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: Optional[int] = None) -> Tensor:
    index, dim, size = _groups.layout(src, index, dim, None, dim_size)
    powers = _below_peaks(src, index, dim, size)[0].exp()
    return powers / _groups.total(powers, index, dim, size).gather(dim, broadcast(index, src, dim))


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: Optional[int] = None
) -> Tensor:
    index, dim, size = _groups.layout(src, index, dim, None, dim_size)
    shifted = _below_peaks(src, index, dim, size)[0]
    sums = _groups.total(shifted.exp(), index, dim, size).gather(dim, broadcast(index, src, dim))
    return shifted - (sums + eps).log()


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    eps: float = 1e-12,
) -> Tensor:
    """An empty group gives 0, or keeps its value in `out`. Otherwise a given `out` is one more term."""
    index, dim, size = _groups.layout(src, index, dim, out, dim_size)
    shifted, peaks = _below_peaks(src, index, dim, size)
    is_empty = _groups.counts(src, index, dim, size) == 0
    logs = (_groups.total(shifted.exp(), index, dim, size).masked_fill(is_empty, 1) + eps).log() + peaks
    if out is None:
        return logs.masked_fill(is_empty, 0)
    return _groups.stored(torch.where(is_empty, out, torch.logaddexp(logs, out.clone())), out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    unbiased: bool = True,
) -> Tensor:
    index, dim, size = _groups.layout(src, index, dim, out, dim_size)
    deviations = src - _groups.mean(src, index, dim, size).gather(dim, broadcast(index, src, dim))
    squares = _groups.total(deviations * deviations, index, dim, size)
    variances = _groups.divided(squares, _groups.counts(src, index, dim, size) - int(unbiased))
    # The root's derivative at 0 is infinite.
    is_flat = variances == 0
    return _groups.stored(variances.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0), out)
