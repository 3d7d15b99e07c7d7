"""Convolution, and the coordinates on which a strided one lands."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Tuple

import torch
from torch import Tensor

from fatops._for_dropins import (
    Displacements,
    Located,
    Route,
    Sites,
    as_ints,
    convolve_sites,
    expect_tensor,
    multiply_rows,
    planned,
    sorted_sites,
)

from ..._version_2 import refuse_keywords
from ...tensor import SparseTensor, expect_sparse
from ..utils import offsets_of, volume_of

Ints = Tuple[int, ...]
_ONES = (1, 1, 1)


def as_triple(name: str, value: Any) -> Ints:
    return tuple(as_ints(name, value, 3, 1))


@functools.lru_cache(maxsize=256)
def _shifts(size: Ints, tensor_stride: Ints) -> Displacements:
    return Displacements(offsets_of(size), _ONES, tensor_stride)


@functools.lru_cache(maxsize=None)
def _warn_of_dilation() -> None:
    warnings.warn("as in TorchSparse 1.4.0, a convolution's dilation does not change its offsets", stacklevel=3)


def _scaled(tensor_stride: Ints, stride: Ints) -> Ints:
    return as_triple("the tensor's stride times stride", [t * s for t, s in zip(tensor_stride, stride)])


def _coarser(sites: Sites, tensor_stride: Ints, size: Ints, stride: Ints) -> Located:
    rounds = all(s in (1, k) for s, k in zip(stride, size))
    shifts = None if rounds else _shifts(size, tensor_stride)
    return Located.new(sorted_sites(sites, _scaled(tensor_stride, stride), shifts), batch_last=True)


def spdownsample(coords: Tensor, stride: Any = 2, kernel_size: Any = 2, tensor_stride: Any = 1) -> Tensor:
    """The coordinates of a strided convolution's output, ascending by (batch, x, y, z)."""
    x = SparseTensor(None, coords, as_triple("tensor_stride", tensor_stride))
    size, stride = as_triple("kernel_size", kernel_size), as_triple("stride", stride)
    return planned(lambda: _coarser(x._locate().sites, x.stride, size, stride).coordinates)


def _find_route(x: SparseTensor, size: Ints, stride: Ints, trains: bool) -> tuple[Route, Tensor]:
    sites, shifts = x._locate().sites, _shifts(size, as_triple("the tensor's stride", x.stride))
    if stride == _ONES:
        return sites.route_onto_itself(shifts, trains), x.coords
    coarse = x.kmaps["sites", _scaled(x.stride, stride)] = _coarser(sites, x.stride, size, stride)
    return sites.route_to(coarse.sites, shifts, trains, sites.first_rows()), coarse.coordinates


def _way_forward(x: SparseTensor, size: Ints, stride: Ints, dilation: Ints, trains: bool) -> tuple[Route, Tensor, Ints]:
    key = (x.stride, size, stride, dilation)
    if key not in x.kmaps:
        x.kmaps[key] = planned(_find_route, x, size, stride, trains)
    route, coords = x.kmaps[key]
    x.cmaps.setdefault(x.stride, x.coords)
    return (route, x.coords, x.stride) if stride == _ONES else (route, coords, _scaled(x.stride, stride))


def _way_back(x: SparseTensor, size: Ints, stride: Ints, dilation: Ints) -> tuple[Route, Tensor, Ints]:
    fine = tuple(t // s for t, s in zip(x.stride, stride))
    saved = x.kmaps.get((fine, size, stride, dilation))
    if saved is None or fine not in x.cmaps:
        raise KeyError(
            f"a transposed convolution needs the maps of an earlier forward one with kernel_size {size}, stride "
            f"{stride} and dilation {dilation} on a tensor of stride {fine}, got kmaps or cmaps that lack them"
        )
    route, coords = saved[0].backwards(), x.cmaps[fine]
    if len(coords) != route.output_rows:
        raise ValueError(
            f"cmaps[{fine}] must have the {route.output_rows} rows of the forward layer, got {len(coords)}"
        )
    return route, coords, fine


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Any,
    bias: Tensor | None = None,
    stride: Any = 1,
    dilation: Any = 1,
    transposed: bool = False,
    **others: Any,
) -> SparseTensor:
    """`weight` is [K, C_in, C_out], or [C_in, C_out] if K is 1."""
    refuse_keywords(others)
    expect_sparse(input)
    expect_tensor("weight", weight)
    size, stride = as_triple("kernel_size", kernel_size), as_triple("stride", stride)
    dilation, volume = as_triple("dilation", dilation), volume_of(size)
    if weight.shape[:-2] != (volume,) and (volume > 1 or weight.ndim != 2):
        raise ValueError(f"weight must have shape [{volume}, C_in, C_out], got {list(weight.shape)}")
    if bias is not None and getattr(bias, "shape", None) != weight.shape[-1:]:
        raise ValueError(f"bias must be a tensor of shape [{weight.shape[-1]}], got {getattr(bias, 'shape', bias)}")
    if dilation != _ONES:
        _warn_of_dilation()
    if volume == 1 and stride == _ONES:
        output = input._with(multiply_rows(input.feats, weight if weight.ndim == 2 else weight[0], bias))
    else:
        if transposed:
            route, coords, tensor_stride = _way_back(input, size, stride, dilation)
        else:
            trains = weight.requires_grad and torch.is_grad_enabled()
            route, coords, tensor_stride = _way_forward(input, size, stride, dilation, trains)
        output = input._with(convolve_sites(input.feats, weight if weight.ndim == 3 else weight[None], bias, route))
        output.coords, output.stride = coords, tensor_stride
    output.cmaps.setdefault(output.stride, output.coords)
    return output
