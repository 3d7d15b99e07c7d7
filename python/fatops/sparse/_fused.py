"""A convolution, a batch norm, a sum and an activation as one call and one autograd node.

It serves blocks that know their own layers. On one scan the host is slower than the GPU, and most of its time goes
into the calls of modules, operators and autograd Functions.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fatops._backends.tensors import TORCH
from fatops._backends.tracing import PLAIN_TYPES
from fatops._coordinates import ConvolutionOperands, KernelMap
from fatops._ops import sparse_conv
from fatops._ops.normalize_rows import AFTER_CONVOLUTION
from fatops._ops.sparse_conv_eager import CAN_HIDE_TABLES, convolution_gradients, direct_apply
from fatops.sparse._batch_norm import NormCall, is_plain_backward, norm_gradients
from fatops.sparse._inner import LINEAR, Activation, activation_of, is_unobserved
from fatops.sparse._layers import BatchNorm, Convolution, Pointwise
from fatops.sparse._tensor import SparseTensor
from fatops.sparse.functional import convolve

# Tools patch classes too.
_NORM_FORWARD, _POINTWISE_FORWARD = BatchNorm.forward, Pointwise.forward
# Which of the output, the convolution's own result and the statistics are wanted.
_OUTPUT, _OUTPUT_AND_STATISTICS = (True, False, False), (True, False, True)


def fused_layers(conv: Convolution, norm: Any, pointwise: Any, x: Any, residual: Any = None) -> SparseTensor | None:
    """`pointwise(norm(conv(x)) + residual)`, where `pointwise` and `residual` may be None.

    It does nothing and returns None if the modules must be called: if one has hooks, for example, or an error to raise.
    The caller vouches that calling `conv` is `convolve` with its attributes.
    """
    activation: Activation | None = LINEAR
    if pointwise is not None:
        is_usual = type(pointwise).forward is _POINTWISE_FORWARD and is_unobserved(pointwise)
        activation = activation_of(pointwise._modules.get("module")) if is_usual else None
    if activation is None or type(norm).forward is not _NORM_FORWARD or not isinstance(x, SparseTensor):
        return None
    kernel, bias = conv._parameters.get("kernel"), conv._parameters.get("bias", False)
    if kernel is None or type(kernel) not in PLAIN_TYPES or not is_unobserved(conv) or not is_unobserved(norm):
        return None
    shape = kernel.shape
    call = NormCall.of(norm._modules.get("bn"), x._array, shape[-1]) if bias is None and not conv.expand else None
    if call is None or kernel.is_neg():
        return None

    is_product = len(shape) == 2
    key, pairs, rows = (x.key, None, len(x)) if is_product else x.manager._route(x.key, conv.window, conv.transposed)
    features = TORCH.autocast(x._read())
    output_rows = rows if pairs is None or key is x.key else len(pairs.output)
    if features.shape != (rows, shape[-2]) or (call.from_batch and output_rows < 2):
        return None
    added = None
    if residual is not None:
        if not x._can_add(residual, key, features, (output_rows, shape[-1])):
            return None
        added = residual._read()

    output = None if pairs is None else convolve_and_normalize(features, kernel, pairs, call, activation, added)
    if output is None:
        output = call.output(convolve(x, kernel, None, conv.window, conv.transposed)._read(), added, activation)
    return x._sealed(output, key)


def convolve_and_normalize(
    features: Tensor, kernel: Tensor, pairs: KernelMap, call: NormCall, activation: Activation, residual: Any = None
) -> Tensor | None:
    """For plain, checked tensors, cast for autocast. None if the convolution must be a call of its own."""
    if not is_grad_enabled():
        wanted = _OUTPUT_AND_STATISTICS if call.from_batch else _OUTPUT
        return _run(features, kernel, residual, call, activation, pairs._operands(False)[0], wanted)[0]
    if call.from_batch and kernel.requires_grad and CAN_HIDE_TABLES:
        return _apply(features, kernel, call.weight, call.bias, residual, call, activation, pairs._operands(True))
    return None


def _run(
    features: Tensor, kernel: Tensor, residual: Any, call: NormCall, activation: Activation, table: Any, wanted: Any
) -> Any:
    inputs = (features, kernel, call.weight, call.bias, residual, *call.running, table[0], table[1])
    return TORCH.run(
        AFTER_CONVOLUTION, (*inputs, call.eps, *activation, call.momentum, call.from_batch, table[2], wanted)
    )


class fatops_sparse_conv_batch_norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        kernel: Tensor,
        weight: Any,
        bias: Any,
        residual: Any,
        call: NormCall,
        activation: Activation,
        operands: ConvolutionOperands,
    ) -> Tensor:
        output, convolved, ctx.statistics = _run(features, kernel, residual, call, activation, operands[0], None)
        activated = None if residual is None or activation is LINEAR else output
        ctx.save_for_backward(convolved, activated, weight, features, kernel)
        ctx.attributes, ctx.operands = (call.eps, *activation, True), operands
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        convolved, output, weight, features, kernel = ctx.saved_tensors
        wanted, is_plain = ctx.needs_input_grad, is_plain_backward(grad, convolved)
        if is_grad_enabled():  # A second derivative needs its history.
            convolved = sparse_conv.convolve_over(features, kernel, None, ctx.operands)
        grad, *others = norm_gradients(ctx, grad, convolved, weight, output, (True, *wanted[2:5]), is_plain)
        # Two nodes would have freed these before the convolution's gradients take memory.
        del convolved, output
        if hasattr(ctx, "maybe_clear_saved_tensors"):
            ctx.maybe_clear_saved_tensors()
        gradients = convolution_gradients(ctx, grad, features, kernel, None)
        return (gradients[0] if wanted[0] else None, gradients[1], *others, None, None, None)


_apply = direct_apply(fatops_sparse_conv_batch_norm)
