"""Sparse convolution over a kernel map."""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array
from fatops._backends.base import Backend
from fatops._backends.description import Result, like
from fatops._backends.operator import Operator, backend_of
from fatops._coordinates import ConvolutionOperands, KernelMap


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
    if not isinstance(kernel_map, KernelMap):
        raise TypeError(f"kernel_map must be a KernelMap, got {type(kernel_map).__name__}")
    shape, rows = features.shape, kernel_map.input._rows
    if len(shape) != 2 or shape[0] != rows:
        raise ValueError(f"features must have shape [{rows}, C_in], a row for each input row, got {list(shape)}")
    if getattr(weight, "ndim", 0) != 3:
        backend.expect_array("weight", weight)
        weight = weight[None] if weight.ndim == 2 and kernel_map.volume == 1 else weight
    if bias is not None:
        backend.expect_array("bias", bias)
        bias = bias[0] if bias.ndim == 2 and bias.shape[0] == 1 else bias
    return convolve_checked(backend, features, weight, bias, kernel_map)


def convolve_checked(
    backend: Backend, features: Array, weight: Array, bias: Array | None, kernel_map: KernelMap
) -> Array:
    """For layers, which know their operands' types and ranks."""
    features = backend.autocast(features)
    records = backend.records_plainly(features, weight, bias)
    if records is not None:
        (neighbors, order, mirrored), backward = kernel_map._operands(records)
        arguments = (features, weight, bias, neighbors, order, None, None, None, None, None, mirrored, None)
        output = backend.run_plain(FORWARD, arguments, backward if records else None)
        if output is not None:
            return output
    return convolve_over(features, weight, bias, kernel_map._operands(backend.wants_gradient(features, weight)))


def convolve_over(features: Array, weight: Array, bias: Array | None, operands: ConvolutionOperands) -> Array:
    (neighbors, order, mirrored), backward = operands
    return FORWARD(features, weight, bias, neighbors, order, *backward[1:6], mirrored, backward[6])


def _shapes(features: Array, weight: Array, bias: Any, neighbors: Array, *others: Any) -> list[Result]:
    return [Result([neighbors.shape[0], weight.shape[2]])]


def _gradient_shapes(grad_output: Array, features: Array, weight: Array, *others: Any) -> list[Result | None]:
    bias_dtype = others[-2]
    return [like(features), like(weight), None if bias_dtype is None else Result([weight.shape[2]], bias_dtype)]


def _composed(features: Array, weight: Array, bias: Array | None, neighbors: Array, *others: Any) -> Array:
    from fatops.reference import sparse_with_torch

    return sparse_with_torch.sparse_conv(features, weight, bias, neighbors.flip(1) if others[-2] else neighbors)


BACKWARD = Operator("sparse_conv_backward", _gradient_shapes, backward="fatops.sparse_conv has no second derivative")
FORWARD = Operator("sparse_conv", _shapes, adjoint=BACKWARD, composed=_composed)
DENSE = Operator("linear_rows")
