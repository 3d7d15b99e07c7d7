"""The sparse layers as functions. Each runs on the device that holds its input, and is bit-repeatable."""

from __future__ import annotations

from typing import Union

import torch
from torch import is_grad_enabled

from fatops._arguments import expect_rank
from fatops._backends.pytorch import TORCH
from fatops._backends.tracing import is_compiling, route
from fatops._ops.sparse_conv import DENSE, convolve_checked
from fatops.sparse._checks import expect_floating, expect_parameter, expect_tensor, per_channel
from fatops.sparse._dense import dense_rows
from fatops.sparse._links import RowLinks
from fatops.sparse._manager import MapKey
from fatops.sparse._recordable import recordable
from fatops.sparse._tensor import (
    Rows,
    Self,
    SparseTensor,
    expect_features,
    expect_kind,
    expect_one_manager,
    expect_same_rows,
    new_rows,
)
from fatops.sparse._window import Window

__all__ = [
    "broadcast",
    "cat",
    "convolve",
    "convolve_channelwise",
    "from_dense",
    "global_pool",
    "instance_norm",
    "pool",
    "prune",
    "union",
    "unpool",
]

# Up to here a GPU is done before the host, which PyTorch's 16-bit casts and product take thrice as long as our call.
_MAX_SMALL_PRODUCTS = 2**30

Target = Union[SparseTensor, MapKey, torch.Tensor, None]
"""Where an output is to lie: on a tensor's rows, on a key's, or on new coordinates."""


def expect_channels(x: Rows, channels: int) -> None:
    if x._array.shape[1] != channels:
        raise ValueError(f"the input must have the layer's {channels} channels, got {x._array.shape[1]}")


def _output_key(
    x: SparseTensor, window: Window, onto: Target, transposed: bool = False, expand: bool = False
) -> MapKey:
    expect_kind("the input", x, SparseTensor)
    expect_kind("window", window, Window)
    manager = x.manager
    manager.expect_dimension(window)
    if onto is None:
        return manager.output_key(x.key, window, transposed, expand)
    if isinstance(onto, MapKey):
        return manager._held(onto)
    if isinstance(onto, torch.Tensor):
        stride = 1 if expand else window.output_stride(x.key.tensor_stride, transposed)
        return manager._insert(onto.to(x.device), stride, "", x.key)
    expect_kind("the output's coordinates", onto, SparseTensor)
    expect_one_manager(x, onto)
    return onto.key


@recordable
def convolve(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    window: Window,
    transposed: bool = False,
    expand: bool = False,
    onto: Target = None,
) -> SparseTensor:
    """`fatops.sparse_conv` with the maps of `x`'s manager.

    Args:
        weight: [K, C_in, C_out], or [C_in, C_out] for a window of one cell and stride 1. That is a matrix product on
            the rows of `x`, whatever `expand` and `onto` say.
        bias: [C_out] or [1, C_out].
        expand: Puts the output on every cell that the window reaches.
    """
    if not isinstance(window, Window) or not isinstance(weight, torch.Tensor):
        expect_kind("window", window, Window)
        expect_tensor("weight", weight)
    if window.is_pointwise and weight.ndim == 2:
        return _multiply_rows(x, weight, bias, window)
    if onto is None and not expand and isinstance(x, SparseTensor):
        key, pairs, rows, _ = x.manager._route(x.key, window, transposed, is_grad_enabled() and weight.requires_grad)
    else:
        key = _output_key(x, window, onto, transposed, expand)
        pairs = x.manager.pairs(x.key, key, window, transposed)
        rows = len(pairs.input)
    shape = weight.shape
    if len(shape) != 3:
        raise ValueError(f"weight must have shape [{window.volume}, C_in, C_out], got {list(shape)}")
    features = x._read()
    if features.shape != (rows, shape[1]):
        expect_features(features, rows, x.manager.device)
        expect_channels(x, shape[1])
    if bias is not None:
        bias = per_channel("bias", bias, shape[2], features).reshape(-1)
    return x._sealed(convolve_checked(TORCH, features, weight, bias, pairs), key)


def _multiply_rows(x: Self, weight: torch.Tensor, bias: torch.Tensor | None, window: Window) -> Self:
    expect_kind("the input", x, Rows)
    x.manager.expect_dimension(window)
    expect_channels(x, weight.shape[0])
    return x._sealed(matrix_product(x._read(), weight, bias), x.key)


def matrix_product(features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """A kernel of one cell. `weight` is [C_in, C_out], and is rounded to the features' dtype as any other kernel is."""
    features = TORCH.autocast(features)
    if bias is not None:
        bias = per_channel("bias", bias, weight.shape[1], features)
    is_small = features.is_cuda and not is_compiling() and len(features) * weight.numel() <= _MAX_SMALL_PRODUCTS
    if is_small and features.element_size() == 2 and route(3, 3, (features, weight, bias)) is False:
        return DENSE(features, weight, None if bias is None else bias.reshape(-1))
    if weight.dtype != features.dtype or weight.device != features.device:
        expect_floating(features)
        expect_parameter("weight", weight, features)
        weight = weight.to(features.dtype)
    return features.mm(weight) if bias is None else torch.addmm(bias.to(features.dtype), features, weight)


@recordable
def convolve_channelwise(
    x: SparseTensor, weight: torch.Tensor, bias: torch.Tensor | None, window: Window
) -> SparseTensor:
    """A convolution in which each channel reads only itself. `weight` is [K, C], and `bias` [C] or [1, C]."""
    key = _output_key(x, window, None)
    expect_tensor("weight", weight)
    expect_rank("weight", weight, 2, f"[{window.volume}, C]")
    expect_channels(x, weight.shape[1])
    result = x.manager.window_links(x.key, key, window).gather(TORCH.autocast(x._read()), "sum", weight)
    if bias is not None:
        result = result + per_channel("bias", bias, weight.shape[1], result).to(result.dtype)
    return x._sealed(result, key)


@recordable
def pool(x: SparseTensor, window: Window, reduction: str = "max", onto: Target = None) -> SparseTensor:
    """The "sum", "mean" or "max" of the rows that are present in each window, or 0 if there is none.

    If the kernel size equals the stride, the window is the cell of the coarser grid, even for an odd size.
    """
    key = _output_key(x, window, onto)
    if window.tiles:
        return x._sealed(x.manager.cell_links(x.key, key).scatter(x._read(), reduction), key)
    return x._sealed(x.manager.window_links(x.key, key, window).gather(x._read(), reduction), key)


@recordable
def unpool(x: SparseTensor, window: Window, expand: bool = False, onto: Target = None) -> SparseTensor:
    """The transpose of sum pooling, onto the rows that a transposed convolution would have."""
    key = _output_key(x, window, onto, True, expand)
    if window.tiles:
        return x.on(x.manager.cell_links(key, x.key).copy(x.features), key)
    return x.on(x.manager.window_links(key, x.key, window).scatter(x.features), key)


@recordable
def global_pool(x: Rows, reduction: str = "mean") -> SparseTensor:
    """The "sum", "mean" or "max" of each batch item, in a row for each of the manager's batch indices, ascending."""
    expect_kind("the input", x, Rows)
    key = x.manager.origins()
    return new_rows(x.sparse_type, x.manager.cell_links(x.key, key).scatter(x.features, reduction), x.manager, key)


@recordable
def broadcast(pooled: SparseTensor, x: Self) -> Self:
    """Gives each row of `x` the one row that `pooled`, such as a result of global pooling, has for its batch item."""
    expect_kind("the input", x, Rows)
    expect_kind("the global tensor", pooled, SparseTensor)
    expect_one_manager(x, pooled)
    return x.on(x.manager.item_links(x.key, pooled.key).copy(pooled.features), x.key)


@recordable
def instance_norm(
    x: Self, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None, eps: float = 1e-8
) -> Self:
    """Gives each channel of each batch item mean 0 and biased variance 1. Statistics are fp32, or fp64 for fp64."""
    expect_kind("the input", x, Rows)
    expect_floating(x.features)
    links = x.manager.cell_links(x.key, x.manager.origins())
    features = x.features.to(torch.promote_types(x.dtype, torch.float32))
    centred = features - links.gather(links.scatter(features, "mean"))
    scale = (links.scatter(centred * centred, "mean") + eps).rsqrt()
    if weight is not None:
        expect_tensor("weight", weight)
        if weight.ndim > 0:
            expect_channels(x, weight.shape[-1])
        scale = scale * per_channel("weight", weight, x.shape[1], features)
    result = centred * links.gather(scale)
    if bias is not None:
        result = result + per_channel("bias", bias, x.shape[1], features)
    return x.on(result.to(x.dtype), x.key)


def prune(x: SparseTensor, keep: torch.Tensor) -> SparseTensor:
    """The rows where `keep` (bool [rows]) is true, in their order."""
    expect_kind("the input", x, SparseTensor)
    key = x.manager.pruned(x.key, keep)
    return x.on(x.manager.cell_links(key, x.key, exact=True).copy(x.features), key)


def union(first: SparseTensor, *others: SparseTensor) -> SparseTensor:
    """The sum over the union of the tensors' coordinates, with the first one's rows first."""
    tensors = (first, *others)
    for x in tensors:
        expect_kind("each tensor", x, SparseTensor)
        expect_one_manager(first, x)
        if x.shape[1] != first.shape[1]:
            raise ValueError(f"the tensors must have as many channels, got {first.shape[1]} and {x.shape[1]}")
    key = first.manager.union([x.key for x in tensors])
    rows = first.manager[key]
    links = RowLinks.of_index(rows._arrays().inverse, len(rows))
    return first.on(links.scatter(torch.cat([x.features for x in tensors])), key)


def cat(first: Self, *others: Self) -> Self:
    """Joins the channels of tensors that have one key."""
    expect_kind("each tensor", first, Rows)
    for x in others:
        expect_same_rows(first, x)
    return first._sealed(torch.cat([first._read(), *(x._read() for x in others)], 1), first.key)


def from_dense(dense: torch.Tensor, keep_zeros: bool = False) -> SparseTensor:
    """The sites of `dense` [B, C, X1 .. XD] in row-major order. Without `keep_zeros`, those with a channel not 0."""
    return SparseTensor(*dense_rows(dense, keep_zeros))
