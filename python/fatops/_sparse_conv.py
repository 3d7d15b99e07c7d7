"""Sparse convolution over a kernel map."""

from __future__ import annotations

from fatops._arguments import backend_of, expect_array, expect_rank
from fatops._backend import Array, Backend
from fatops._compute import sparse_conv as compute
from fatops._coordinates import KernelMap

_NO_BACKWARD_MAP = (False, None, None, None, None, None)


def sparse_conv(features: Array, weight: Array, kernel_map: KernelMap, bias: Array | None = None) -> Array:
    """out[r] = bias + sum over offsets j of features[kernel_map.neighbors[r, j]] @ weight[j].

    The map decides whether this is a submanifold, strided or transposed convolution. Results are bit-repeatable.

    Args:
        features: [input rows, C_in]. Under autocast it is cast as for a matrix product.
        weight: [K, C_in, C_out], or [C_in, C_out] if K is 1. It is rounded to the dtype of `features`.
        bias: [C_out] or [1, C_out].

    Returns:
        [output rows, C_out] in the dtype of `features`. Sums are fp32, or fp64 for fp64.
    """
    backend = backend_of("features", features)
    expect_array(backend, "weight", weight)
    expect_array(backend, "bias", bias, optional=True)
    if not isinstance(kernel_map, KernelMap):
        raise TypeError(f"kernel_map must be a KernelMap, got {type(kernel_map).__name__}")
    expect_array(backend, "kernel_map's coordinates", kernel_map.input._cached.value[0])
    rows = len(kernel_map.input)
    if features.ndim != 2 or features.shape[0] != rows:
        raise ValueError(
            f"features must have shape [{rows}, C_in], a row for each input row, got {list(features.shape)}"
        )
    if weight.ndim == 2 and kernel_map.volume == 1:
        weight = weight[None]
    expect_rank("weight", weight, 3, "[K, C_in, C_out]")
    if bias is not None and bias.ndim == 2 and bias.shape[0] == 1:
        bias = bias[0]
    return convolve_checked(backend, features, weight, bias, kernel_map)


def convolve_checked(
    backend: Backend, features: Array, weight: Array, bias: Array | None, kernel_map: KernelMap
) -> Array:
    """For layers, which know their operands' types and ranks: a single scan is bound by the host."""
    if backend.shortcuts is not None:
        output = backend.shortcuts.sparse_conv(features, weight, bias, kernel_map)
        if output is not None:
            return output
    table = kernel_map._forward_table()
    backward_map = kernel_map._backward_map() if backend.wants_gradient(features, weight) else _NO_BACKWARD_MAP
    return backend.call(compute.sparse_conv, backend.autocast(features), weight, bias, *table, *backward_map)
