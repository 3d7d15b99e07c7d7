"""What TorchScript leaves out: the library's kernels, and the checks that read an index."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops._for_dropins import CachedTensors, as_index, expect_tensor, is_tracing, winning_rows
from fatops.sparse import RowLinks


def _can_read(index: Tensor) -> bool:
    return index.numel() > 0 and not (is_tracing() or index.is_meta or CachedTensors.is_capturing(index))


def expect_operands(src: Tensor, name: str, index: Tensor) -> None:
    expect_tensor("src", src)
    as_index(name, index)
    if index.device != src.device:
        raise ValueError(f"{name} must be on {src.device}, like src, got {index.device}")
    if not 1 <= index.ndim <= src.ndim:
        raise ValueError(f"{name} must have from 1 to the {src.ndim} axes of src, got shape {list(index.shape)}")


def checked_size(index: Tensor, size: int | None) -> int:
    """The number of groups: `size`, or as many as `index` names. On a GPU a bad index would end the process."""
    if size is not None and not _can_read(index):
        return size
    lowest, highest = torch.stack(torch.aminmax(index)).tolist() if index.numel() else (0, -1)
    size = highest + 1 if size is None else size
    if lowest < 0 or highest >= size:
        raise IndexError(f"index must be between 0 and {size - 1}, got {lowest if lowest < 0 else highest}")
    return size


def expect_pointers(indptr: Tensor, length: int | None) -> None:
    if _can_read(indptr):
        ends = indptr[..., -1:] if length is None else torch.full_like(indptr[..., :1], length)
        if (indptr.diff(prepend=torch.zeros_like(ends), append=ends) < 0).any():
            raise IndexError(
                f"indptr must ascend from at least 0 to at most {length or 'its last value'}, got {indptr}"
            )


def suits_kernels(src: Tensor, index: Tensor, dim: int) -> bool:
    """They reduce floating-point rows, with one index for each."""
    is_rows = dim == 0 and src.ndim > 1 and index.shape[0] == index.numel() == src.shape[0]
    return is_rows and src.is_floating_point() and src.numel() > 0 and _can_read(index)


class _Sum(torch.autograd.Function):
    """Its gradient is PyTorch's own gather, so it has derivatives of every order, as the original has."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, size: int, is_mean: bool) -> Tensor:
        ctx.save_for_backward(index)
        ctx.links, ctx.is_mean = RowLinks.of_index(index, size), is_mean
        return ctx.links.scatter(rows, "mean" if is_mean else "sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors
        if ctx.is_mean:
            counts = ctx.links.groups()[0].diff().clamp_(min=1)
            grad = (grad.to(torch.promote_types(grad.dtype, torch.float32)) / counts[:, None]).to(grad.dtype)
        return grad.index_select(0, index), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Any) -> Tensor:
        return ctx.links.scatter(tangent, "mean" if ctx.is_mean else "sum")


def sum_rows(src: Tensor, index: Tensor, size: int, is_mean: bool) -> Tensor:
    result = _Sum.apply(src.flatten(1), index.flatten(), size, is_mean)
    return result if src.ndim == 2 else result.view(size, *src.shape[1:])


def extreme_rows(src: Tensor, index: Tensor, size: int, is_max: bool) -> Tensor:
    rows = src.detach().flatten(1)
    winners = winning_rows(RowLinks.of_index(index.flatten(), size), rows if is_max else -rows)
    return winners.long().masked_fill_(winners < 0, len(src)).view(size, *src.shape[1:])
