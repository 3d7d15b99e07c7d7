"""Sparse convolution of plain PyTorch tensors, with its tables hidden from autograd.

Autograd takes about a microsecond for each tensor that a Function is given or saves, and a kernel map has seven.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops import _native
from fatops._backends.description import DEFINITIONS
from fatops._backends.tensors import TORCH, direct_apply
from fatops._backends.tracing import is_compiling, route
from fatops._coordinates import ConvolutionOperands, KernelMap

_FORWARD = DEFINITIONS["sparse_conv"].index
_BACKWARD: Any = DEFINITIONS["sparse_conv_backward"]
keeps_graph: Any = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)
"""Whether a backward pass retains the graph. If not it must drop its tables, or a loss that is kept would hold them."""
CAN_HIDE_TABLES = keeps_graph is not None


def convolve_eagerly(features: Tensor, weight: Any, bias: Any, kernel_map: KernelMap) -> Tensor | None:
    """None if the call is unusual in any way, and must take the general route with its checks."""
    records = None if is_compiling() or weight is None else route(3, 3, (features, weight, bias))
    if records is None or weight.ndim != 3 or (bias is not None and bias.ndim != 1):
        return None
    shape = features.shape
    if len(shape) != 2 or shape[0] != kernel_map.input._rows or (records and not CAN_HIDE_TABLES):
        return None
    try:
        return (_apply if records else _run)(TORCH.autocast(features), weight, bias, kernel_map._operands(records))
    except (_native.UnusualArgument, _native.NoImageError):
        return None


def _run(features: Tensor, weight: Tensor, bias: Any, operands: ConvolutionOperands) -> Tensor:
    neighbors, order, mirrored = operands[0]
    return _native.run(
        TORCH, _FORWARD, (features, weight, bias, neighbors, order, None, None, None, None, None, mirrored)
    )


class fatops_sparse_conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Any, operands: ConvolutionOperands) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.others = (*operands[1], bias.dtype if bias is not None and bias.requires_grad else None)
        return _run(features, weight, bias, operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        gradients = _BACKWARD(grad, *ctx.saved_tensors, *ctx.others, ctx.needs_input_grad)
        if not keeps_graph():
            ctx.others = None
        return (*gradients, None)


_apply = direct_apply(fatops_sparse_conv)
