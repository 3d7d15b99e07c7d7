"""Sparse tensors and layers for PyTorch, in any dimension, on a GPU or the CPU."""

from fatops.sparse import functional
from fatops.sparse._data import Voxels, batch_coordinates, quantize
from fatops.sparse._layers import (
    BatchNorm,
    ChannelwiseConvolution,
    Convolution,
    GlobalPooling,
    InstanceNorm,
    Linear,
    Pointwise,
    Pooling,
    Unpooling,
)
from fatops.sparse._links import RowLinks
from fatops.sparse._manager import CoordinateManager, MapKey
from fatops.sparse._recording import Network, record
from fatops.sparse._tensor import SparseTensor, TensorField
from fatops.sparse._voxelize import PaddedVoxels, hard_voxelize, voxel_cells, voxel_grid_size
from fatops.sparse._window import Window
from fatops.sparse.functional import broadcast, cat, from_dense, prune, union

__all__ = [
    "BatchNorm",
    "ChannelwiseConvolution",
    "Convolution",
    "CoordinateManager",
    "GlobalPooling",
    "InstanceNorm",
    "Linear",
    "MapKey",
    "Network",
    "PaddedVoxels",
    "Pointwise",
    "Pooling",
    "RowLinks",
    "SparseTensor",
    "TensorField",
    "Unpooling",
    "Voxels",
    "Window",
    "batch_coordinates",
    "broadcast",
    "cat",
    "from_dense",
    "functional",
    "hard_voxelize",
    "prune",
    "quantize",
    "record",
    "union",
    "voxel_cells",
    "voxel_grid_size",
]
