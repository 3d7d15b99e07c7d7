"""The commonest eager calls, with nothing between the caller and the library.

Small calls are bound by the host, and the general way through `Operator` takes twice as long. Each function here gives
the same result as that, or None if there is anything unusual about its arguments. The library still checks them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled

from fatops import _native
from fatops._bias_act import ACTIVATIONS
from fatops._coordinates import KernelMap
from fatops._torch import bias_act as general_bias_act
from fatops._torch import deform_attn as general_deform_attn
from fatops._torch import sparse_conv as general_sparse_conv
from fatops._torch.backend import LARGE, TORCH
from fatops._torch.operator import are_plain, direct_apply
from fatops._workspace import launch_with_workspace

new_empty = Tensor.new_empty
_launch = TORCH.launch_with
_BILINEAR = (0.5, False)
_NUMBERS = (float, int)
_WITH_PIECES = {name: ACTIVATIONS[name] for name in ("linear", "relu", "lrelu")}


def bias_act(x: Tensor, b: Any, dim: Any, act: Any, alpha: Any, gain: Any, clamp: Any) -> Tensor | None:
    if not are_plain(x, b) or type(act) is not str or act not in _WITH_PIECES or type(dim) is not int or dim != 1:
        return None
    number, usual_alpha, usual_gain = _WITH_PIECES[act]
    alpha = usual_alpha if alpha is None else alpha
    gain = usual_gain if gain is None else gain
    clamp = math.inf if clamp is None else clamp
    if not (isinstance(alpha, _NUMBERS) and isinstance(gain, _NUMBERS) and isinstance(clamp, _NUMBERS)):
        return None
    shape = x.shape
    if len(shape) not in (2, 4) or (b is not None and b.shape != (shape[1],)) or not _is_usual(x):
        return None
    parameters = (number, 1, alpha, gain, clamp)
    if (x.requires_grad or (b is not None and b.requires_grad)) and is_grad_enabled():
        return _apply_bias_act(x, b, parameters)
    y = empty_like(x)
    _launch(0, _native.bias_act, [x, b], [y, None], parameters)
    return y


class fatops_bias_act(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, b: Tensor | None, parameters: tuple[Any, ...]) -> Tensor:
        y = empty_like(x)
        has_kinks = parameters[0] != 0 or parameters[4] != math.inf
        pieces = new_empty(x, (x.numel() + 7) // 8 * 2, dtype=torch.uint8) if has_kinks else None
        _launch(0, _native.bias_act, [x, b], [y, pieces], parameters)
        ctx.save_for_backward(pieces)
        ctx.parameters = (b.dtype if b is not None and b.requires_grad else None, parameters)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (pieces,), (bias_dtype, parameters) = ctx.saved_tensors, ctx.parameters
        if is_grad_enabled() or not are_plain(grad) or not _is_usual(grad):
            grad_x, grad_b = general_bias_act.backward(grad, None, None, pieces, False, bias_dtype, False, *parameters)
            return grad_x, None if bias_dtype is None else grad_b, None
        grad_x = empty_like(grad)
        grad_b = None if bias_dtype is None else new_empty(grad, grad.shape[1], dtype=bias_dtype)
        _launch(0, _native.bias_act_backward, [grad, None, None, pieces], [grad_x, grad_b], (*parameters, False))
        return grad_x, grad_b, None


def deform_attn(value: Tensor, shapes: Any, starts: Any, locations: Any, weights: Any) -> Tensor | None:
    if (
        shapes is None
        or locations is None
        or weights is None
        or not are_plain(value, shapes, starts, locations, weights)
    ):
        return None
    if value.ndim != 4 or locations.ndim != 6 or not (_is_usual(value) and _is_usual(locations)):
        return None
    if (value.requires_grad or locations.requires_grad or weights.requires_grad) and is_grad_enabled():
        return _apply_deform_attn(value, shapes, starts, locations, weights)
    return _attend(value, shapes, starts, locations, weights)


def _attend(value: Tensor, shapes: Tensor, starts: Tensor | None, locations: Tensor, weights: Tensor) -> Tensor:
    batch, _, heads, channels = value.shape
    output = new_empty(value, batch, locations.shape[1], heads * channels)
    _launch(
        0, _native.ms_deformable_im2col, [value, shapes, starts, locations, weights, None, None], [output], _BILINEAR
    )
    return output


def deform_attn_gradients(grad: Tensor, operands: tuple[Any, ...], wanted: tuple[bool, ...]) -> list[Any]:
    """The `wanted` gradients of value, locations and weights, given `deform_attn`'s arguments. It takes every call."""
    value, shapes, starts, locations, weights = operands
    arrays = (value, locations, weights)
    if is_grad_enabled() or not (are_plain(grad, *operands) and _is_usual(value) and _is_usual(locations)):
        results = general_deform_attn.backward(
            grad, None, [*wanted, False], *arrays, None, shapes, starts, [], [], [], 0.5, False
        )
        return [result if flag else None for result, flag in zip(results, wanted)]
    results = [empty_like(array) if flag else None for array, flag in zip(arrays, wanted)]
    inputs = [value, shapes, starts, locations, weights, None, None, None, grad]
    _launch(0, _native.ms_deformable_col2im, inputs, [*results, None], _BILINEAR)
    return results


class fatops_deform_attn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        ctx.save_for_backward(*operands)
        return _attend(*operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        for_value, _, _, for_locations, for_weights = ctx.needs_input_grad
        value, locations, weights = deform_attn_gradients(
            grad, ctx.saved_tensors, (for_value, for_locations, for_weights)
        )
        return value, None, None, locations, weights


def sparse_conv(features: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap) -> Tensor | None:
    if not are_plain(features, weight, bias) or not _is_usual(features):
        return None
    features = TORCH.autocast(features)
    if is_grad_enabled() and (
        features.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _apply_sparse_conv(features, weight, bias, kernel_map)
    return _convolve(features, weight, bias, kernel_map)


def _convolve(features: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap) -> Tensor:
    neighbors, order, mirrored = kernel_map._forward_table()
    rows, shape = order.shape[0], weight.shape
    output = TORCH.empty(features, (rows, shape[2]))
    kind = ("sparse_conv", shape, features.dtype, rows.bit_length())
    inputs = [features, weight, bias, neighbors, order]
    launch_with_workspace(TORCH, kind, _native.sparse_conv, inputs, [output], mirrored, TORCH.allows_tf32(features))
    return output


class fatops_sparse_conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap) -> Tensor:
        output = _convolve(features, weight, bias, kernel_map)
        mirrored, *backward_map = kernel_map._backward_map()
        # The arrays and not the map, so that a loss that is kept after its backward pass holds none of them.
        ctx.save_for_backward(features, weight, kernel_map._forward_table().neighbors, *backward_map)
        ctx.parameters = (bias.dtype if bias is not None and ctx.needs_input_grad[2] else None, mirrored)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        saved, wanted, (bias_dtype, mirrored) = ctx.saved_tensors, ctx.needs_input_grad, ctx.parameters
        features, weight = saved[:2]
        if is_grad_enabled() or not are_plain(grad, features, weight):
            results = general_sparse_conv.backward(grad, *saved[:3], *wanted[:2], bias_dtype, mirrored, *saved[3:])
            return (*(result if flag else None for result, flag in zip(results, wanted)), None)
        shape = weight.shape
        gradients = [
            empty_like(features) if wanted[0] else None,
            empty_like(weight) if wanted[1] else None,
            None if bias_dtype is None else new_empty(weight, shape[2], dtype=bias_dtype),
        ]
        kind = ("sparse_conv_backward", shape, features.dtype, grad.shape[0].bit_length())
        tf32 = TORCH.allows_tf32(features)
        launch_with_workspace(TORCH, kind, _native.sparse_conv_backward, [grad, *saved], gradients, mirrored, tf32)
        return (*gradients, None)


def _is_usual(tensor: Tensor) -> bool:
    """Results that are large and on the CPU go the general way, which asks for huge pages."""
    return tensor.is_contiguous() and (tensor.is_cuda or (tensor.numel() < LARGE and not tensor.is_meta))


_apply_bias_act = direct_apply(fatops_bias_act)
_apply_deform_attn = direct_apply(fatops_deform_attn)
_apply_sparse_conv = direct_apply(fatops_sparse_conv)
