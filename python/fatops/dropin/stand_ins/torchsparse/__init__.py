"""TorchSparse 1.4.0 on fatops' sparse core. A coordinate is (x, y, z, batch)."""

from . import nn, utils
from .operators import cat
from .tensor import PointTensor, SparseTensor
from .version import __version__

__all__ = ["PointTensor", "SparseTensor", "__version__", "cat", "nn", "utils"]
