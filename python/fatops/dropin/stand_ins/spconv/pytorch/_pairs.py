"""Which rows a layer joins, and on which its output lies: what the original keeps under an `indice_key`."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple, Tuple

from fatops._for_dropins import Displacements, GridStep, Located, as_int, planned, reached_sites

from . import ops
from .core import IndiceData, SparseConvTensor

Ints = Tuple[int, ...]
_MAX_VOLUME = 2**20


class Geometry(NamedTuple):
    ksize: Ints
    stride: Ints
    padding: Ints
    dilation: Ints

    @staticmethod
    def of(layer: Any) -> Geometry:
        return Geometry(tuple(layer.kernel_size), tuple(layer.stride), tuple(layer.padding), tuple(layer.dilation))


def volume_of(kernel_size: Any) -> int:
    return as_int("the product of kernel_size", functools.reduce(int.__mul__, kernel_size), 1, _MAX_VOLUME)


@functools.lru_cache(maxsize=256)
def _taps(geometry: Geometry) -> Displacements:
    """Coarse cell u meets the fine cells u * stride + tap, and the last axis varies fastest."""
    axes = [range(-p, k * d - p, d) for k, _, p, d in zip(*geometry)]
    ones = [1] * len(axes)
    taps = Displacements(list(itertools.product(*axes)), ones, ones)
    if max(geometry.stride) > 1:
        taps.stride = geometry.stride
    return taps


@functools.lru_cache(maxsize=256)
def _centred_taps(ksize: Ints, dilation: Ints) -> Displacements:
    if not all(size % 2 for size in ksize):
        raise ValueError(f"kernel_size must be odd in a submanifold convolution, got {list(ksize)}")
    return _taps(Geometry(ksize, (1,) * len(ksize), tuple(k // 2 * d for k, d in zip(ksize, dilation)), dilation))


@functools.lru_cache(maxsize=256)
def _step_down(geometry: Geometry, bounds: Ints) -> GridStep:
    # Windows that tile the grid need one point for each row, and not one for each tap.
    tiles = geometry.ksize == geometry.stride and not any(geometry.padding) and max(geometry.dilation) == 1
    return GridStep((), () if tiles else tuple(-value for value in _taps(geometry).flat), geometry.stride, bounds)


def _located(layer: Any, x: SparseConvTensor) -> Located:
    if len(x.spatial_shape) != layer.ndim or x.indices.shape[1:] != (1 + layer.ndim,):
        raise ValueError(
            f"{type(layer).__name__} needs {layer.ndim} spatial axes, got the spatial_shape {x.spatial_shape} and "
            f"indices of shape {list(x.indices.shape)}"
        )
    return x._locate()


def _submanifold(layer: Any, x: SparseConvTensor, trains: bool) -> IndiceData:
    located = _located(layer, x)
    route = located.sites.route_onto_itself(_centred_taps(tuple(layer.kernel_size), tuple(layer.dilation)), trains)
    return IndiceData(
        route, True, layer.kernel_size, layer.dilation, located, located, x.spatial_shape, x.spatial_shape
    )


def _regular(layer: Any, x: SparseConvTensor, trains: bool) -> IndiceData:
    located, geometry, transposed = _located(layer, x), Geometry.of(layer), getattr(layer, "transposed", False)
    sizes = x._sizes()
    if transposed:
        shape = ops.get_deconv_output_size(sizes[1:], *geometry, layer.output_padding)
    else:
        shape = ops.get_conv_output_size(sizes[1:], *geometry)
    if min(shape) < 1:
        raise ValueError(
            f"spatial_shape must leave {layer} a cell on every axis, got {list(sizes[1:])}, giving {shape}"
        )
    sites, taps, bounds = located.sites, _taps(geometry), (sizes[0], *shape)
    step = GridStep(geometry.stride, taps.flat, (), bounds) if transposed else _step_down(geometry, bounds)
    reached = reached_sites(sites, step)
    route = sites.route_to(reached, taps, trains, sites.repeats, transposed)
    return IndiceData(
        route, False, layer.kernel_size, layer.dilation, located, Located.new(reached), x.spatial_shape, shape
    )


def find_pairs(layer: Any, x: SparseConvTensor, trains: bool) -> IndiceData:
    """For a convolution or a pooling. `trains` also builds what the gradients need, in the same launches."""
    return planned(_submanifold if layer.subm else _regular, layer, x, trains)


def expect_new_key(layer: Any, x: SparseConvTensor) -> None:
    if layer.indice_key in x.indice_dict:
        raise ValueError(
            f"indice_key must be new to the input of {type(layer).__name__}, got {layer.indice_key!r} again: only "
            "submanifold convolutions share a key"
        )


def saved_for_inverse(layer: Any, x: SparseConvTensor) -> IndiceData:
    saved = x.indice_dict.get(layer.indice_key)
    if saved is None or saved.is_subm:
        keys = [key for key, data in x.indice_dict.items() if not data.is_subm]
        raise ValueError(
            f"indice_key must be that of an earlier strided or pooling layer, one of {keys}, got {layer.indice_key!r}"
        )
    return saved
