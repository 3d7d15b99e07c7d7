"""What TorchScript leaves out: the library's kernels, and the checks that read an index."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fatops._for_dropins import (
    GROUP_LINKS,
    REDUCE_WITH_RECORD,
    CachedTensors,
    as_index,
    expect_tensor,
    is_tracing,
    refuse_onnx_export,
)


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
    refuse_onnx_export("A scatter with no dim_size", "the size of its result depends on the index's values")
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


def _are_rows(src: Tensor) -> bool:
    return src.ndim > 1 and src.is_floating_point() and src.numel() > 0


def suits_scatter(src: Tensor, index: Tensor, dim: int) -> bool:
    """The kernels reduce floating-point rows, with one index for each."""
    return dim == 0 and _are_rows(src) and index.shape[0] == index.numel() == src.shape[0] and _can_read(index)


def suits_segments(src: Tensor, indptr: Tensor) -> bool:
    return indptr.ndim == 1 and _are_rows(src) and _can_read(indptr)


class _Groups(NamedTuple):
    """As `RowLinks` has them, in int32. A row that is in no group has the target -1, or the number of groups."""

    targets: Tensor
    starts: Tensor
    entries: Tensor


def _padded(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, [0, 0, 0, 1])


class _Reduce(torch.autograd.Function):
    """Its gradient is plain PyTorch, so it has derivatives of every order. The second result is a maximum's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, groups: _Groups, reduction: str) -> tuple[Tensor, Tensor]:
        values, record = REDUCE_WITH_RECORD(rows, None, None, *groups, len(groups.starts) - 1, True, reduction)
        if reduction == "max":
            record = record.long().masked_fill_(record < 0, rows.shape[0])
        ctx.groups, ctx.reduction = groups, reduction
        ctx.save_for_backward(record)
        ctx.save_for_forward(record)
        ctx.mark_non_differentiable(record)
        return values, record

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (record,), targets = ctx.saved_tensors, ctx.groups.targets[:, 0]
        if ctx.reduction == "max":
            return grad.new_zeros(len(targets) + 1, grad.shape[1]).scatter_(0, record, grad)[:-1], None, None
        if ctx.reduction == "mean":
            grad = (grad.to(torch.promote_types(grad.dtype, torch.float32)) / record.clamp(min=1)).to(grad.dtype)
        return _padded(grad).index_select(0, targets % (grad.shape[0] + 1)), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
        if ctx.reduction == "max":
            return _padded(tangent).gather(0, ctx.saved_tensors[0]), None
        return _Reduce.apply(tangent, ctx.groups, ctx.reduction)[0], None


def _reduce(src: Tensor, groups: _Groups, reduction: str) -> tuple[Tensor, Tensor]:
    if reduction == "min":
        values, rows = _reduce(-src, groups, "max")
        return 0 - values, rows  # An empty group's 0 stays positive.
    values, record = _Reduce.apply(src.flatten(1), groups, reduction)
    if src.ndim == 2:
        return values, record
    shape = values.shape[0], *src.shape[1:]
    return values.view(shape), record.view(shape) if reduction == "max" else record


def scatter_rows(src: Tensor, index: Tensor, size: int, reduction: str) -> tuple[Tensor, Tensor]:
    targets = index.reshape(-1, 1).int().contiguous()
    return _reduce(src, _Groups(targets, *GROUP_LINKS(targets, size)), reduction)


def segment_rows(src: Tensor, indptr: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """The rows are grouped already, so there is no sort."""
    starts = indptr.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    entries = torch.arange(src.shape[0], dtype=torch.int32, device=src.device)
    targets = torch.searchsorted(starts, entries, out_int32=True, right=True).sub_(1)
    return _reduce(src, _Groups(targets[:, None], starts, entries), reduction)
