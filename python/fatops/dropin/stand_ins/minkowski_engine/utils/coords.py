"""Relating the rows of two tensors."""

from __future__ import annotations

import torch

from fatops._for_dropins import expect_kind, expect_one_manager

from ..MinkowskiSparseTensor import SparseTensor


def get_coords_map(x: SparseTensor, y: SparseTensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int64 rows of `x`, and for each the row of `y`, a tensor on the same or a coarser grid, whose cell holds it."""
    expect_kind("x", x, SparseTensor)
    expect_kind("y", y, SparseTensor)
    expect_one_manager(x, y)
    if any(coarse % fine if fine else coarse for fine, coarse in zip(x.tensor_stride, y.tensor_stride)):
        raise ValueError(f"y's tensor stride must be a multiple of x's, {x.tensor_stride}, got {y.tensor_stride}")
    return x.coordinate_manager.stride_map(x.coordinate_map_key, y.coordinate_map_key)
