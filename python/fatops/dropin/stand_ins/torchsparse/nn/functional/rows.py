"""The functions that need no map."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops._for_dropins import expect_shape
from fatops.sparse import RowLinks

from ...tensor import SparseTensor, expect_sparse
from ..utils import fapply


def relu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    return fapply(input, torch.nn.functional.relu, inplace=inplace)


def leaky_relu(input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True) -> SparseTensor:
    return fapply(input, torch.nn.functional.leaky_relu, negative_slope, inplace)


def batch_items(x: SparseTensor) -> RowLinks:
    """From each row to its batch item. It waits for the GPU, to learn the largest index."""
    expect_sparse(x)
    expect_shape(x.feats, len(x.coords), None)
    batch = x.coords[:, -1]
    lowest, highest = torch.stack([batch.min(), batch.max()]).tolist() if len(batch) else (0, -1)
    if lowest < 0 or highest >= len(batch) + 2**20:
        limits = "at least 0, and leave at most 2^20 items empty"
        raise ValueError(f"the batch indices, in the last column, must be {limits}, got {lowest} to {highest}")
    return RowLinks.of_index(batch, int(highest) + 1)


def global_avg_pool(inputs: SparseTensor) -> Tensor:
    return batch_items(inputs).scatter(inputs.feats, "mean")


def global_max_pool(inputs: SparseTensor) -> Tensor:
    return batch_items(inputs).scatter(inputs.feats, "max")


def spcrop(input: SparseTensor, coords_min: Any = None, coords_max: Any = None) -> SparseTensor:
    """The rows with coords_min <= (x, y, z) < coords_max, in a tensor with empty maps."""
    expect_sparse(input)
    positions = input.coords[:, :3]
    keep = torch.ones_like(positions, dtype=torch.bool)
    if coords_min is not None:
        keep &= positions >= torch.as_tensor(coords_min, device=keep.device)
    if coords_max is not None:
        keep &= positions < torch.as_tensor(coords_max, device=keep.device)
    rows = keep.all(1).nonzero()[:, 0]
    return SparseTensor(input.feats[rows], input.coords[rows], input.stride)
