"""The steps from which SPVCNN builds its point branch. None of them waits for the GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops._for_dropins import as_index, as_int, expect_shape, expect_tensor
from fatops.sparse import RowLinks

from ...tensor import expect_int32_rows

# Those of 64-bit FNV-1a, as int64, whose products wrap round in the same way.
_BASIS, _PRIME = 14695981039346656037 - 2**64, 1099511628211


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """int64 [N]; or [K, N], with each row moved by each of `offsets` [K, 3]. Models sort by these values."""
    expect_int32_rows("coords", coords, 4)
    if offsets is not None:
        expect_int32_rows("offsets", offsets, 3)
        coords = coords + torch.nn.functional.pad(offsets.to(coords.device), [0, 1])[:, None]
    first, *others = (coords.long() & 0xFFFFFFFF).unbind(-1)
    hashes = (first ^ _BASIS) * _PRIME
    for column in others:
        hashes = hashes.bitwise_xor_(column).mul_(_PRIME)
    return ((hashes >> 60) & 15) ^ (hashes & (2**60 - 1))


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """The first position of each query in `references` [n], or -1."""
    queries, references = as_index("queries", queries).long(), as_index("references", references).long()
    if references.ndim != 1:
        raise ValueError(f"references must have shape [n], got {list(references.shape)}")
    if len(references) == 0:
        return torch.full_like(queries, -1)
    ordered, positions = references.sort(stable=True)
    found = torch.searchsorted(ordered, queries.contiguous()).clamp_(max=len(ordered) - 1)
    return positions[found].masked_fill_(ordered[found] != queries, -1)


def _shifted(index: Tensor, count: int) -> Tensor:
    """Positions in an array of `count` entries between two more, which take whatever is out of range."""
    index = as_index("index", index)
    if index.ndim != 1:
        raise ValueError(f"index must have shape [N], got {list(index.shape)}")
    return index.long().clamp(-1, count) + 1


def spcount(coords: Tensor, num: Any) -> Tensor:
    """int32 [num]: how often each of 0 .. num - 1 occurs."""
    num = as_int("num", num, 0)
    slots = _shifted(coords, num)
    ones = torch.ones_like(slots, dtype=torch.int32)
    return ones.new_zeros(num + 2).index_add_(0, slots, ones)[1:-1]


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """Row i adds feats[i] / counts[coords[i]] to row coords[i], in the features' dtype even under autocast."""
    counts = as_index("counts", counts)
    if counts.ndim != 1:
        raise ValueError(f"counts must have shape [voxels], got {list(counts.shape)}")
    slots = _shifted(coords, len(counts))
    expect_shape(feats, len(slots), None)
    shares = torch.nn.functional.pad(counts, [1, 1])[slots, None]
    targets = (slots[:, None] - 1).masked_fill_(shares == 0, -1).int()
    weights = shares.to(torch.promote_types(feats.dtype, torch.float32)).reciprocal_()
    return RowLinks(targets, len(counts), weights).scatter(feats)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: Any = 1) -> Tensor:
    """[8, N]: each point's trilinear weights, renormalised over the corners that `idx_query` [8, N] has."""
    expect_tensor("coords", coords)
    expect_tensor("idx_query", idx_query)
    if coords.ndim != 2 or coords.shape[1] < 3 or idx_query.shape != (8, len(coords)):
        shapes = f"{list(coords.shape)} and {list(idx_query.shape)}"
        raise ValueError(f"coords and idx_query must have shapes [N, 3 or more] and [8, N], got {shapes}")
    positions = coords.detach()[:, :3].t() / scale
    fractions = positions - positions.floor()
    x, y, z = torch.stack([1 - fractions, fractions], 1)
    weights = (x[:, None, None] * y[:, None] * z).flatten(0, 2).masked_fill(idx_query == -1, 0)
    return (weights / (weights.sum(0).to(torch.promote_types(weights.dtype, torch.float32)) + 1e-8)).to(weights.dtype)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """The sum over j of weights[n, j] * feats[coords[n, j]], without the corners that are -1."""
    expect_shape(feats, None, None)
    expect_tensor("weights", weights)
    index = as_index("index", coords)
    if index.ndim != 2 or weights.shape != index.shape:
        raise ValueError(f"index and weights must both be [N, 8], got {list(index.shape)} and {list(weights.shape)}")
    targets = index.clamp(-1, len(feats)).int().contiguous()
    return RowLinks(targets, len(feats), weights.contiguous()).gather(feats)
