"""Convolutions with their batch norms, sums and activations: a call for each, and one autograd node for a block.

It serves blocks that know their own layers. On one scan the host is slower than the GPU, and most of its time goes
into the calls of modules, operators and autograd Functions.
"""

from __future__ import annotations

import enum
from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor, is_grad_enabled, nn

from fatops import _native
from fatops._backends.tensors import TORCH, direct_apply
from fatops._backends.tracing import CAN_HIDE_TABLES, is_compiling, keeps_graph, route
from fatops._cached.with_torch import CachedTensors
from fatops._coordinates import ConvolutionOperands, KernelMap
from fatops._ops import sparse_conv
from fatops._ops.normalize_rows import AFTER_CONVOLUTION, BACKWARD, THROUGH_CONVOLUTION
from fatops.sparse._batch_norm import NormCall, has_kernels, is_plain_backward
from fatops.sparse._inner import GLOBAL_HOOKS, LINEAR, Activation, activation_of, plain_state
from fatops.sparse._layers import BatchNorm, Pointwise
from fatops.sparse._tensor import SparseTensor

Layer = Tuple[Tensor, Optional[ConvolutionOperands], NormCall, Activation]
"""A kernel, its tables unless it has one cell, and what follows it."""


class Shortcut(enum.Enum):
    """What is added before a block's last activation."""

    NONE = enum.auto()
    INPUT = enum.auto()
    LAST_LAYER = enum.auto()
    """The last layer reads the block's input, and adds the result of the others."""


_NONE, _INPUT, _LAST_LAYER = Shortcut  # Looking a member up takes as long as a call.
# Tools patch classes too.
_NORM_FORWARD, _POINTWISE_FORWARD, _SEQUENTIAL_FORWARD = BatchNorm.forward, Pointwise.forward, nn.Sequential.forward
# Which of the output, the convolution's own result and the statistics are wanted.
_OUTPUT, _OUTPUT_AND_STATISTICS = (True, False, False), (True, False, True)
_NO_TABLE = (None, None, False)
# From this size a block's output is freed before its last convolution's gradients take memory, which costs a call.
# A dense layer's gradients then go to cuBLAS.
_MIN_ELEMENTS_TO_FREE_EARLY = 2**21


def fused_block(
    x: Any, branch: list[Any], shortcut: Any, pointwise: Any, convolution_forward: Callable[..., Any]
) -> SparseTensor | None:
    """A residual block. None if its modules must be called: if one has hooks, for example, or an error to raise.

    Args:
        branch: Convolutions and norms in turn. `pointwise` follows each norm, but the last one only after the sum.
        shortcut: None, or a `Sequential` of a convolution and a norm.
        convolution_forward: A `forward` that is `convolve` with the module's attributes.
    """
    if is_compiling() or any(GLOBAL_HOOKS) or not isinstance(x, SparseTensor):
        return None
    own = plain_state(pointwise, _POINTWISE_FORWARD)
    activation = own and activation_of(own["_modules"].get("module"))
    if shortcut is not None:
        own = plain_state(shortcut, _SEQUENTIAL_FORWARD) if type(shortcut) is nn.Sequential else None
        if own is None or len(own["_modules"]) != 2:
            return None
        branch = [*branch, *own["_modules"].values()]
    features = x._read()
    if not activation or features.ndim != 2:
        return None

    # All the modules are read first, since the tables that they need depend on whether any is learning.
    found, tensors = [], [features]
    for index in range(0, len(branch), 2):
        conv, norm = plain_state(branch[index], convolution_forward), plain_state(branch[index + 1], _NORM_FORWARD)
        call = conv and norm and NormCall.read(norm["_modules"].get("bn"))
        if not conv or not call or conv["expand"] or conv["_parameters"].get("bias", False) is not None:
            return None
        kernel = conv["_parameters"].get("kernel", False)
        found.append((kernel, conv["window"], conv["transposed"], call))
        tensors += (kernel, *call.arrays[:4])
    records = route(len(tensors), len(tensors), tuple(tensors))
    if records is None or (records and not CAN_HIDE_TABLES):
        return None
    if not has_kernels(features.device, features.dtype) or TORCH.autocast(features) is not features:
        return None

    layers: list[Layer] = []
    key, rows, channels = target = first = (x.key, *features.shape)
    operands = known = None
    for kernel, window, transposed, call in found:
        if shortcut is not None and len(layers) == len(found) - 1:
            target, (key, rows, channels) = (key, rows, channels), first
            layers[-1] = (*layers[-1][:3], LINEAR)
        is_dense = window.is_pointwise
        if kernel.shape != ((channels, call.channels) if is_dense else (window.volume, channels, call.channels)):
            return None
        if not is_dense and known != (key, window.signature, transposed):
            known = (key, window.signature, transposed)
            output_key, pairs, input_rows, output_rows = x.manager._route(key, window, transposed, records)
            if input_rows != rows:
                return None
            operands = pairs._operands(records)
        if not is_dense:
            key, rows = output_key, output_rows
        if rows < 2 and not call.frozen:
            return None
        channels = call.channels
        layers.append((kernel, None if is_dense else operands, call, activation))
    if (key, rows, channels) != target:
        return None
    return x._sealed(_run(features, layers, _INPUT if shortcut is None else _LAST_LAYER, records), key)


def convolve_and_normalize(
    features: Tensor, kernel: Tensor, pairs: KernelMap, call: NormCall, activation: Activation
) -> Tensor | None:
    """For plain, checked tensors, cast for autocast. None if the convolution must be a call of its own."""
    records = route(4, 4, (features, kernel, *call.arrays))
    if records is None or (records and not CAN_HIDE_TABLES):
        return None
    return _run(features, [(kernel, pairs._operands(records), call, activation)], _NONE, records)


def _run(x: Tensor, layers: list[Layer], shortcut: Shortcut, records: bool) -> Tensor:
    if not records:
        return _compute(x, layers, shortcut, None)
    learned: list[Any] = []
    for kernel, _, call, _ in layers:
        learned += (kernel, call.arrays[0], call.arrays[1])
    return _apply(x, (layers, shortcut), *learned)


def _inputs_of_last_layer(x: Tensor, y: Tensor, shortcut: Shortcut) -> tuple[Tensor, Tensor | None]:
    """Its features and its residual, from the block's input and the result of the other layers."""
    return (x, y) if shortcut is _LAST_LAYER else (y, x if shortcut is _INPUT else None)


def _compute(x: Tensor, layers: list[Layer], shortcut: Shortcut, saved: list[Any] | None) -> Tensor:
    """`saved` gets each layer's features, kernel and convolved features."""
    y = x
    for layer in layers:
        kernel, operands, call, activation = layer
        features, residual = _inputs_of_last_layer(x, y, shortcut) if layer is layers[-1] else (y, None)
        neighbors, order, mirrored = _NO_TABLE if operands is None else operands[0]
        wanted = None if saved is not None else _OUTPUT if call.frozen else _OUTPUT_AND_STATISTICS
        inputs = (features, kernel, residual, *call.arrays, neighbors, order)
        y, convolved, call.statistics = _native.run(
            TORCH,
            AFTER_CONVOLUTION.index,
            (*inputs, call.eps, *activation, call.frozen, call.momentum, mirrored, wanted),
        )
        if saved is not None:
            saved += (features, kernel, convolved)
    return y


class fatops_sparse_conv_batch_norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: tuple[list[Layer], Shortcut], *learned: Any) -> Tensor:
        """`learned` is each layer's kernel, and its norm's weight and bias."""
        saved: list[Any] = []
        output = _compute(x, *block, saved)
        ctx.save_for_backward(*saved, None if block[1] is _NONE else output)
        ctx.block = block
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        saved, (layers, shortcut), is_kept = list(ctx.saved_tensors), ctx.block, keeps_graph()
        if not is_plain_backward(grad, saved[0]):
            gradients = _gradients_by_layers(grad, saved, layers, shortcut, ctx.needs_input_grad)
        else:
            ctx.maybe_clear_saved_tensors()  # So that each is freed as soon as it has been used.
            gradients = _gradients(grad, saved, layers, shortcut, ctx.needs_input_grad, is_kept)
        if not is_kept:
            ctx.block = None
        return gradients


_apply = direct_apply(fatops_sparse_conv_batch_norm)


def _gradients(
    grad: Any, saved: list[Any], layers: list[Layer], shortcut: Shortcut, wanted: Sequence[bool], is_kept: bool
) -> tuple[Any, ...]:
    """Goes back through the layers and empties `saved`, which is therefore empty when the first layer's turn comes.

    A layer usually takes one call, through its norm and on through its convolution. A large one stops between the two,
    so that what only the norm needed is freed first. Unless the graph `is_kept`, the convolved features give way to
    their gradient.
    """
    output, of_shortcut = saved.pop(), None
    of_learned: tuple[Any, ...] = ()
    for _, operands, call, activation in reversed(layers):
        convolved, kernel, features = saved.pop(), saved.pop(), saved.pop()
        for_kernel, for_weight, for_bias = wanted[len(saved) + 2 : len(saved) + 5]
        for_features = wanted[0] or (bool(saved) and shortcut is not _LAST_LAYER)
        for_residual = shortcut is _LAST_LAYER or (shortcut is _INPUT and wanted[0])
        inputs: Any = (grad, convolved, call.statistics, output)
        attributes = (call.eps, *activation, call.frozen)
        frees_early = output is not None and output.numel() >= _MIN_ELEMENTS_TO_FREE_EARLY
        if operands is None and convolved.numel() >= _MIN_ELEMENTS_TO_FREE_EARLY:
            inputs += (*attributes, (True, for_weight, for_bias, for_residual))
            of_convolved, of_weight, of_bias, of_residual = _native.run(TORCH, BACKWARD.index, inputs)
            frees_early = True
        else:
            tables, cells = (_identity(features), kernel[None]) if operands is None else (operands[1][1:], kernel)
            # The first layer's kernel adds the shortcut's gradient to that of the block's input.
            addend, of_shortcut = (None, of_shortcut) if saved else (of_shortcut, None)
            goes_on = (False, False) if frees_early else (for_features, for_kernel)
            flags = (is_kept, for_weight, for_bias, for_residual, *goes_on)
            inputs += (features, cells, addend, *tables[:5], *attributes, tables[5], flags)
            of_convolved, of_weight, of_bias, of_residual, grad, of_kernel = _native.run(
                TORCH, THROUGH_CONVOLUTION.index, inputs
            )
            if operands is None and of_kernel is not None:
                of_kernel = of_kernel[0]
        if frees_early:
            grad = convolved if of_convolved is None else of_convolved
            inputs = convolved = of_convolved = output = None
            grad, of_kernel = _convolution_gradients(
                grad, features, kernel, operands, (for_features, for_kernel, False)
            )
        of_learned = (of_kernel, of_weight, of_bias, *of_learned)
        if shortcut is not _NONE:  # Only the last layer has a residual.
            grad, of_shortcut = (of_residual, grad) if shortcut is _LAST_LAYER else (grad, of_residual)
            output, shortcut = None, _NONE
        del inputs, of_residual, of_convolved
    return (grad if of_shortcut is None else grad.add_(of_shortcut), None, *of_learned)


def _identity(features: Tensor) -> tuple[Any, ...]:
    """The backward tables of a kernel of one cell. They let a small dense layer take one call in place of four."""
    count = len(features)
    numbers = torch.arange(count + 1, dtype=torch.int32, device=features.device)
    rows = numbers[:count]
    pairs = rows[None]
    return rows[:, None], rows, pairs, pairs, numbers[count:], False


def _convolution_gradients(
    grad: Tensor, features: Tensor, kernel: Tensor, operands: ConvolutionOperands | None, wanted: Sequence[bool]
) -> Sequence[Any]:
    if operands is not None:
        return sparse_conv.BACKWARD(grad, features, kernel, *operands[1], None, wanted)[:2]
    return sparse_conv.DENSE(grad, kernel.t()) if wanted[0] else None, features.t().mm(grad) if wanted[1] else None


def _gradients_by_layers(
    grad: Tensor, saved: list[Any], layers: list[Layer], shortcut: Shortcut, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """For second derivatives, and for whatever watches a backward pass: the block again, with a node for each step."""

    def repeat() -> tuple[Tensor, list[Any]]:
        given = [saved[0], None]
        for kernel, (_, _, call, _) in zip(saved[1::3], layers):
            given += (kernel, *call.arrays[:2])
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            # Views, so that the hooks of the tensors themselves do not run twice.
            inputs: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in given]
            x = y = inputs[0]
            for index, layer in enumerate(layers):
                kernel, weight, bias = inputs[2 + 3 * index : 5 + 3 * index]
                y, residual = _inputs_of_last_layer(x, y, shortcut) if layer is layers[-1] else (y, None)
                y = (
                    y.mm(kernel.to(y.dtype))
                    if layer[1] is None
                    else sparse_conv.convolve_over(y, kernel, None, layer[1])
                )
                y = layer[2].recorded_output(y, weight, bias, residual, layer[3])
        return y, [tensor for tensor, is_wanted in zip(inputs, wanted) if is_wanted]

    gradients = iter(torch.autograd.grad(*CachedTensors.complete(repeat), grad, create_graph=is_grad_enabled()))
    return tuple(next(gradients) if is_wanted else None for is_wanted in wanted)
