"""Index arrays that are built when first needed, and then kept.

Whoever reads them later cannot know when they were built: on which stream, inside a graph capture, or in which of
PyTorch's modes. These classes see to it that it does not matter.
"""

from __future__ import annotations

from typing import Any

from fatops._arguments import is_tensor
from fatops._cached.host import Cached
from fatops._cached.with_cupy import CachedCupy

__all__ = ["Cached", "cache_type"]


def cache_type(array: Any) -> type[Cached]:
    """The class for arrays of this one's library."""
    if is_tensor(array):
        from fatops._cached.with_torch import CachedTensors

        return CachedTensors
    return CachedCupy if hasattr(array, "__cuda_array_interface__") else Cached
