"""Joining clouds into a batch. Nothing here removes duplicates."""

from __future__ import annotations

import itertools
import warnings
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from fatops._for_dropins import as_tensor
from fatops.sparse import batch_coordinates


def batched_coordinates(coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> torch.Tensor:
    return batch_coordinates(coords, dtype, "cpu" if device is None else device)


def _joined(name: str, items: Sequence[torch.Tensor]) -> torch.Tensor:
    if len({item.shape[1:] for item in items if item.shape != (0,)}) > 1:
        shapes = [list(item.shape) for item in items]
        raise ValueError(f"the items of {name} must differ only in their rows, got shapes {shapes}")
    return torch.cat(list(items))


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    coordinates = batch_coordinates(coords, dtype, device)
    if not isinstance(feats, Iterable):
        raise TypeError(f"feats must be a list of arrays, got {type(feats).__name__}")
    parts = [as_tensor("each item of feats", item) for item in feats]
    rows, feature_rows = [len(item) for item in coords], [len(item) if item.ndim else None for item in parts]
    if rows != feature_rows:
        raise ValueError(f"feats must have the rows of coords, {rows}, got {feature_rows}")
    features = _joined("feats", parts)
    if labels is None:
        return coordinates, features
    if len(labels) != len(rows):
        raise ValueError(f"labels must have an item for each of {len(rows)} clouds, got {len(labels)}")
    if not all(isinstance(item, (torch.Tensor, np.ndarray)) for item in labels):
        return coordinates, features, list(labels)
    return coordinates, features, _joined("labels", [torch.atleast_1d(as_tensor("labels", item)) for item in labels])


def batch_sparse_collate(data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> tuple[Any, ...]:
    items = [tuple(item) for item in data]
    lengths = sorted({len(item) for item in items})
    if lengths not in ([2], [3]):
        raise ValueError(f"the items must all be (coords, feats) or all (coords, feats, labels), got lengths {lengths}")
    columns = list(zip(*items))
    return sparse_collate(columns[0], columns[1], columns[2] if len(columns) == 3 else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate` on the first items, as many as stay within a positive `limit_numpoints`."""

    def __init__(self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None) -> None:
        self.limit_numpoints = limit_numpoints
        self.dtype = dtype
        self.device = device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        totals = list(itertools.accumulate(len(item[0]) for item in list_data))
        count = sum(self.limit_numpoints <= 0 or total <= self.limit_numpoints for total in totals)
        if totals and count == 0:
            raise ValueError(
                f"limit_numpoints must allow the first cloud's {totals[0]} points, got {self.limit_numpoints}"
            )
        if count < len(totals):
            warnings.warn(f"limit_numpoints={self.limit_numpoints} leaves clouds out of a batch", stacklevel=2)
        return batch_sparse_collate(list_data[:count], self.dtype, self.device)
