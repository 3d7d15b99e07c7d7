"""The layers over `Sites`, as functions of plain features."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from fatops._backends.pytorch import TORCH
from fatops._backends.tracing import are_plain
from fatops._ops.sparse_conv import convolve_checked
from fatops.sparse._batch_norm import NormCall
from fatops.sparse._checks import expect_tensor
from fatops.sparse._dense import dense_index, expect_addressable
from fatops.sparse._fused import convolve_and_normalize
from fatops.sparse._inner import LINEAR, Activation, activation_of
from fatops.sparse._links import RowLinks
from fatops.sparse._recordable import recordable
from fatops.sparse._sites import Located, Route, planned
from fatops.sparse.functional import matrix_product


def expect_shape(features: Any, rows: int | None, channels: int | None) -> None:
    """None allows any size."""
    expect_tensor("features", features)
    shape = features.shape
    if len(shape) != 2 or rows not in (None, shape[0]) or channels not in (None, shape[1]):
        wanted = f"[{'n' if rows is None else rows}, {'C' if channels is None else channels}]"
        raise ValueError(f"features must have shape {wanted}, a row for each of the layer's inputs, got {list(shape)}")


def multiply_rows(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is [C_in, C_out]."""
    expect_shape(features, None, weight.shape[0])
    return matrix_product(features, weight, bias)


@recordable
def convolve_sites(features: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
    """`weight` is [K, C_in, C_out] with any strides."""
    if getattr(features, "shape", None) != (route.input_rows, weight.shape[1]):
        expect_shape(features, route.input_rows, weight.shape[1])
    if route.reads is None and route.writes is None:
        return convolve_checked(TORCH, features, weight, bias, route.pairs)
    features, centre = TORCH.autocast(features), route.centre
    cells = features if route.reads is None else route.reads.scatter(features)
    around = weight if centre is None else torch.cat([weight[:centre], weight[centre + 1 :]])
    result = convolve_checked(TORCH, cells, around, None, route.pairs)
    result = result if route.writes is None else route.writes.gather(result)
    if centre is not None:
        return result + multiply_rows(features, weight[centre], bias)
    return result if bias is None else result + bias.to(result.dtype)


class Tail(NamedTuple):
    """PyTorch's batch norm and perhaps an activation, whose `modules` need not be called because nothing could tell."""

    call: NormCall
    activation: Activation
    modules: int

    @staticmethod
    def of(modules: Sequence[Any], features: Tensor, rows: int, channels: int) -> Tail | None:
        """For the first one or two of `modules`, on an input of this size that is otherwise like `features`."""
        call = NormCall.of(modules[0], features, channels) if modules and rows > 1 else None
        if call is None:
            return None
        activation = activation_of(modules[1]) if len(modules) > 1 else None
        return Tail(call, LINEAR, 1) if activation is None else Tail(call, activation, 2)

    def apply(self, features: Tensor) -> Tensor:
        return self.call.output(features, None, self.activation)

    def after_convolution(self, features: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
        """`apply(convolve_sites(...))`, if possible as one call and one autograd node."""
        is_direct, output = bias is None and route.reads is None and route.writes is None, None
        if is_direct and are_plain(weight) and features.shape == (route.input_rows, weight.shape[1]):
            output = convolve_and_normalize(TORCH.autocast(features), weight, route.pairs, self.call, self.activation)
        return self.apply(convolve_sites(features, weight, bias, route)) if output is None else output


@recordable
def reduce_sites(features: Tensor, route: Route, reduction: str) -> Tensor:
    """The "max" or "mean" of the rows that are present in each window."""
    expect_shape(features, route.input_rows, None)
    windows = planned(lambda: RowLinks(route.pairs._neighbors(), len(route.pairs.input)))
    if route.reads is None:
        return windows.gather(features, reduction)
    if reduction == "max":
        return windows.gather(route.reads.scatter(features, "max"), "max")
    wide = features.to(torch.promote_types(features.dtype, torch.float32))
    sums = windows.gather(route.reads.scatter(torch.cat([wide, wide.new_ones(len(wide), 1)], 1)))
    return (sums[:, :-1] / sums[:, -1:]).to(features.dtype)


@recordable
def dense_sites(features: Tensor, located: Located, sizes: tuple[int, ...], channels_first: bool) -> Tensor:
    """The array [B, C, X1 .. XD] or [B, X1 .. XD, C] for `sizes` (B, X1 .. XD). Of a repeated cell's rows, one wins."""
    expect_shape(features, located.sites.rows, None)
    channels = features.shape[1]
    shape = [sizes[0], channels, *sizes[1:]]
    expect_addressable(shape)
    if located.sites.bounds == sizes:
        index = located.coordinates.long()
    else:
        index, _ = dense_index(located.coordinates, shape, 0, [1] * (len(sizes) - 1))
    dense = features.new_zeros(shape if channels_first else [*sizes, channels])
    batch, *position = index.unbind(1)
    where: Any = (batch, slice(None), *position) if channels_first else (batch, *position)
    dense[where] = features
    return dense
