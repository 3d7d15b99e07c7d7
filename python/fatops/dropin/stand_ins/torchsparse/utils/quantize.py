"""Finds the voxels of a cloud of NumPy points."""

from __future__ import annotations

from typing import Any

import torch

from fatops import sparse
from fatops._for_dropins import as_positions, ascending_order

__all__ = ["sparse_quantize"]


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The distinct int32 cells, ascending; if asked, in a list with each cell's first point and each point's cell."""
    voxels = sparse.quantize(as_positions("coords", coords).double(), voxel_size)
    order = ascending_order(voxels.coordinates)
    results = [voxels.coordinates[order]]
    if return_index:
        results.append(voxels.first_points[order])
    if return_inverse:
        results.append(torch.empty_like(order).index_put_((order,), torch.arange(len(order)))[voxels.inverse])
    return [result.numpy() for result in results] if len(results) > 1 else results[0].numpy()
