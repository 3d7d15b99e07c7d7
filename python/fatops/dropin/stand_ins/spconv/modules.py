"""The containers of version 1.2.1."""

from __future__ import annotations

from torch import Tensor

from .pytorch import modules
from .pytorch.core import SparseConvTensor
from .pytorch.modules import SparseModule, is_spconv_module

__all__ = ["SparseModule", "SparseSequential", "is_spconv_module"]


class SparseSequential(modules.SparseSequential):
    """An ordinary module's result is assigned to the features of the tensor that it was given."""

    @staticmethod
    def _with_features(x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        x.features = features
        return x
