"""spconv on fatops' sparse core. `spconv.pytorch` follows version 2.3.8, and the layers here version 1.2.1."""

from . import constants, conv, modules, ops, pytorch, utils
from .conv import (
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
)
from .core import ConvAlgo
from .modules import SparseModule, SparseSequential
from .pytorch import (
    AddTable,
    ConcatTable,
    Identity,
    JoinTable,
    RemoveGrid,
    SparseConvTensor,
    SparseMaxPool2d,
    SparseMaxPool3d,
    ToDense,
)

__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [2, 3, 8]

__all__ = [
    "AddTable",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "ToDense",
    "constants",
    "conv",
    "modules",
    "ops",
    "pytorch",
    "utils",
]
