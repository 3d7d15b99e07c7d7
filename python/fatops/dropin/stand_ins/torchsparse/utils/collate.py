"""Joins a loader's samples into a batch."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from fatops._for_dropins import as_tensor

from ..tensor import SparseTensor

__all__ = ["sparse_collate", "sparse_collate_fn"]


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Appends each tensor's position in the list to its coordinates, and joins their rows."""
    strides = {x.stride for x in inputs}
    if len(strides) != 1:
        raise ValueError(f"inputs must be sparse tensors of one stride, got the strides {sorted(strides)}")
    clouds = [as_tensor("coords", x.coords) for x in inputs]
    coords = [
        torch.cat([cloud, torch.full((len(cloud), 1), item, dtype=torch.int32, device=cloud.device)], 1)
        for item, cloud in enumerate(clouds)
    ]
    return SparseTensor(torch.cat([as_tensor("feats", x.feats) for x in inputs]), torch.cat(coords), *strides)


def sparse_collate_fn(inputs: Any) -> Any:
    """Joins dictionaries key by key. Any other list is returned as it is."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {name: _collate(name, [sample[name] for sample in inputs]) for name in inputs[0]}


def _collate(name: Any, values: list[Any]) -> Any:
    if isinstance(values[0], (np.ndarray, torch.Tensor)):
        return torch.stack([as_tensor(repr(name), value) for value in values])
    return sparse_collate(values) if isinstance(values[0], SparseTensor) else sparse_collate_fn(values)
