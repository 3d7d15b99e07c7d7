"""Sparse convolution of plain PyTorch tensors, with its tables hidden from autograd.

Autograd takes about a microsecond for each tensor that a Function is given or saves, and a kernel map has seven.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, is_grad_enabled

from fatops import _native
from fatops._backends.description import DEFINITIONS
from fatops._backends.tensors import TORCH
from fatops._backends.tracing import are_plain
from fatops._coordinates import ConvolutionOperands, KernelMap

_FORWARD = DEFINITIONS["sparse_conv"]
_BACKWARD: Any = DEFINITIONS["sparse_conv_backward"]
_keeps_graph: Any = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)
CAN_HIDE_TABLES = _keeps_graph is not None


def convolve_eagerly(features: Tensor, weight: Any, bias: Any, kernel_map: KernelMap) -> Tensor | None:
    """None if the call is unusual in any way, and must take the general route with its checks."""
    if weight is None or not are_plain(features, weight, bias) or weight.ndim != 3:
        return None
    shape = features.shape
    if len(shape) != 2 or shape[0] != kernel_map.input._rows or (bias is not None and bias.ndim != 1):
        return None
    try:
        if is_grad_enabled():
            if features.requires_grad or weight.requires_grad:
                operands = kernel_map._operands(True)
                return _apply(TORCH.autocast(features), weight, bias, operands) if CAN_HIDE_TABLES else None
            if bias is not None and bias.requires_grad:
                return None
        return _run(TORCH.autocast(features), weight, bias, kernel_map._operands(False))
    except _native.UnusualArgument:
        return None


def _run(features: Tensor, weight: Tensor, bias: Any, operands: ConvolutionOperands) -> Tensor:
    neighbors, order, mirrored = operands[0]
    return TORCH.run(_FORWARD, (features, weight, bias, neighbors, order, None, None, None, None, None, mirrored))


def convolution_gradients(ctx: Any, grad: Tensor, features: Tensor, weight: Tensor, bias_dtype: Any) -> Any:
    """Those of a Function's first two inputs, and of a bias if it has a dtype. `ctx.operands` has the tables."""
    wanted = (*ctx.needs_input_grad[:2], bias_dtype is not None)
    gradients = _BACKWARD(grad, features, weight, *ctx.operands[1], bias_dtype, wanted)
    if not _keeps_graph():  # As for saved tensors: a loss that is kept after its backward pass must hold none.
        ctx.operands = None
    return gradients


class fatops_sparse_conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Any, operands: ConvolutionOperands) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.operands, ctx.bias_dtype = operands, bias.dtype if bias is not None and bias.requires_grad else None
        return _run(features, weight, bias, operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return (*convolution_gradients(ctx, grad, *ctx.saved_tensors, ctx.bias_dtype), None)


def direct_apply(function: Any) -> Callable[..., Any]:
    """A Function's own `apply` takes microseconds to look for torch.func's transforms, which never come this way."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


_apply = direct_apply(fatops_sparse_conv)
