"""Functions of several sparse tensors."""

from __future__ import annotations

from typing import Sequence

import torch

from .tensor import SparseTensor

__all__ = ["cat"]


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Joins the channels, row by row."""
    features = torch.cat([x.feats for x in inputs], 1)
    return inputs[0]._with(features)
