"""Functions of several sparse tensors."""

from __future__ import annotations

import torch

from fatops import CoordinateMap
from fatops._for_dropins import ascending_order, expect_shape, planned
from fatops.sparse import RowLinks

from .core import SparseConvTensor, expect_sparse


def _union(indices: torch.Tensor) -> tuple[torch.Tensor, RowLinks]:
    order = ascending_order(indices)
    cells = CoordinateMap(indices[order])
    return cells.coordinates, RowLinks.of_index(torch.empty_like(order).index_put_((order,), cells.inverse), len(cells))


def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum by coordinate, with the rows ascending. It keeps the keys of a tensor that has just those rows."""
    if not tensors:
        raise ValueError("sparse_add needs a sparse tensor, got none")
    first = tensors[0]
    for x in tensors:
        expect_sparse(x)
        expect_shape(x.features, len(x.indices), first.features.shape[1])
        if x._sizes() != first._sizes():
            raise ValueError(
                f"the tensors must have one batch_size and spatial_shape, got {first._sizes()} and {x._sizes()}"
            )
    indices, links = planned(_union, torch.cat([x.indices for x in tensors]))
    features = links.scatter(torch.cat([x.features for x in tensors]))
    same = next((x for x in tensors if x.indices.equal(indices)), None)
    if same is not None:
        return same.replace_feature(features)
    return SparseConvTensor(features, indices, first.spatial_shape, first.batch_size)


sparse_add_hash_based = sparse_add
