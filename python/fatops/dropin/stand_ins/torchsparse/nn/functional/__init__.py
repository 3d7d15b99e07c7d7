"""The layers as functions, and the steps between points and voxels."""

from .conv import conv3d, spdownsample
from .points import calc_ti_weights, spcount, spdevoxelize, sphash, sphashquery, spvoxelize
from .rows import global_avg_pool, global_max_pool, leaky_relu, relu, spcrop

__all__ = [
    "calc_ti_weights",
    "conv3d",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "spcount",
    "spcrop",
    "spdevoxelize",
    "spdownsample",
    "sphash",
    "sphashquery",
    "spvoxelize",
]
