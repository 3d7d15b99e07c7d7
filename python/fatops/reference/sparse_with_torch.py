"""Sparse convolution and reductions of rows from PyTorch's own functions. A negative index is an absent row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _widened(features: Tensor) -> Tensor:
    return features.to(torch.promote_types(features.dtype, torch.float32))


def sparse_conv(features: Tensor, weight: Tensor, bias: Tensor | None, neighbors: Tensor) -> Tensor:
    rows = _widened(features)
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    total = rows.new_zeros(neighbors.shape[0], weight.shape[2]) + (0 if bias is None else bias.to(rows.dtype))
    for matrix, column in zip(weight.to(features.dtype).to(rows.dtype).unbind(0), neighbors.long().unbind(1)):
        total = total + (padded[column] @ matrix).masked_fill(column[:, None] < 0, 0)
    return total.to(features.dtype)


def reduce_rows(
    features: Tensor, channel_weights: Any, weights: Any, targets: Tensor, rows: int, scatter: bool, reduction: str
) -> Tensor:
    wide, (count, volume), channels = _widened(features), targets.shape, features.shape[1]
    own = torch.arange(count, device=targets.device)[:, None].expand(count, volume)
    is_absent = (targets < 0) | (targets >= (rows if scatter else features.shape[0]))
    sources, sinks = (own, targets.long()) if scatter else (targets.long(), own)
    # Absent links lead from one added row to another.
    terms = torch.cat([wide, wide.new_zeros(1, channels)])[sources.masked_fill(is_absent, features.shape[0])]
    sinks = sinks.masked_fill(is_absent, rows).flatten()
    if weights is not None:
        terms = terms * weights.to(wide.dtype)[..., None]
    if channel_weights is not None:
        terms = terms * channel_weights.to(features.dtype).to(wide.dtype)
    terms = terms.flatten(0, 1)
    if reduction == "max":
        index, values, links = sinks[:, None].expand(-1, channels), terms.detach(), count * volume
        best = values.new_zeros(rows + 1, channels).scatter_reduce(0, index, values, "amax", include_self=False)
        numbers = torch.arange(links, device=targets.device)[:, None].expand(-1, channels)
        numbers = numbers.masked_fill((values != best.gather(0, index)) & ~values.isnan(), links)
        winners = numbers.new_full((rows + 1, channels), links).scatter_reduce(0, index, numbers, "amin")
        return torch.cat([terms, terms.new_zeros(1, channels)]).gather(0, winners)[:rows].to(features.dtype)
    total = terms.new_zeros(rows + 1, channels).index_add(0, sinks, terms)
    if reduction == "mean":
        total = total / sinks.new_zeros(rows + 1).index_add(0, sinks, torch.ones_like(sinks)).clamp(min=1)[:, None]
    return total[:rows].to(features.dtype)
