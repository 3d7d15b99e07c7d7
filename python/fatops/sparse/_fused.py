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
from fatops._coordinates import KernelMap
from fatops._ops import sparse_conv
from fatops._ops.normalize_rows import AFTER_CONVOLUTION
from fatops.sparse._batch_norm import NormCall, direct_apply, is_plain_backward, norm_gradients
from fatops.sparse._inner import LINEAR, Activation, activation_of, is_unobserved
from fatops.sparse._layers import BatchNorm, Convolution, Pointwise
from fatops.sparse._tensor import SparseTensor
from fatops.sparse.functional import convolve

# Which of the output, the convolution's own result and the statistics are wanted.
_OUTPUT, _OUTPUT_AND_STATISTICS = (True, False, False), (True, False, True)


def fused_layers(conv: Convolution, norm: Any, pointwise: Any, x: Any, residual: Any = None) -> SparseTensor | None:
    """`pointwise(norm(conv(x)) + residual)`, where `pointwise` and `residual` may be None.

    It does nothing and returns None if the modules must be called: if one has hooks, for example, or an error to raise.
    The caller vouches that calling `conv` is `convolve` with its attributes.
    """
    activation: Activation | None = LINEAR
    if pointwise is not None:
        is_usual = type(pointwise).forward is Pointwise.forward and is_unobserved(pointwise)
        activation = activation_of(pointwise._modules.get("module")) if is_usual else None
    if activation is None or type(norm).forward is not BatchNorm.forward or not isinstance(x, SparseTensor):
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

    if pairs is not None and not is_grad_enabled():
        wanted = _OUTPUT_AND_STATISTICS if call.from_batch else _OUTPUT
        return x._sealed(_run(features, kernel, added, call, activation, pairs._forward_table(), wanted)[0], key)
    if pairs is not None and call.from_batch and kernel.requires_grad:
        return x._sealed(_apply(features, kernel, call.weight, call.bias, added, call, activation, pairs), key)
    convolved = convolve(x, kernel, None, conv.window, conv.transposed)
    return x._sealed(call.output(convolved._read(), added, activation), key)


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
        pairs: KernelMap,
    ) -> Tensor:
        table = pairs._forward_table()
        output, convolved, ctx.statistics = _run(features, kernel, residual, call, activation, table, None)
        reverse_mirrored, *backward_map = pairs._backward_map()
        activated = None if residual is None or activation is LINEAR else output
        ctx.save_for_backward(
            convolved, activated, weight, table.order, features, kernel, table.neighbors, *backward_map
        )
        ctx.attributes, ctx.mirrored = (call.eps, *activation, True), (table.mirrored, reverse_mirrored)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        convolved, output, weight, order, *operands = ctx.saved_tensors
        wanted, is_plain = ctx.needs_input_grad, is_plain_backward(grad, convolved)
        if is_grad_enabled():  # A second derivative needs its history.
            convolved = sparse_conv.FORWARD(*operands[:2], None, operands[2], order, *operands[3:], *ctx.mirrored)
        grad, *others = norm_gradients(ctx, grad, convolved, weight, output, (True, *wanted[2:5]), is_plain)
        # Two nodes would have freed these before the convolution's gradients take memory.
        del convolved, output
        if hasattr(ctx, "maybe_clear_saved_tensors"):
            ctx.maybe_clear_saved_tensors()
        arguments = (grad, *operands, ctx.mirrored[1], None, (wanted[0], wanted[1], False))
        gradients = TORCH.run(sparse_conv.BACKWARD, arguments) if is_plain else sparse_conv.BACKWARD(*arguments)
        return (*(gradients[index] if wanted[index] else None for index in (0, 1)), *others, None, None, None)


_apply = direct_apply(fatops_sparse_conv_batch_norm)
