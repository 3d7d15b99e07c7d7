"""PyTorch's convolutions, with second derivatives that are convolutions of the same shapes.

For the weight's second derivative PyTorch convolves with a kernel as large as the image, for which cuDNN has no fast
algorithm. But a convolution and its two gradients are each other's derivatives, so those three kernels are enough.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fatops._backends.tensors import TORCH
from fatops._backends.tracing import are_plain, is_compiling, is_vectorized, route

# On smaller images PyTorch's own derivative is quick, and its autograd node takes less of the CPU's time.
_FEWEST_PIXELS = 32 * 32
_will_execute = getattr(torch._C, "_will_engine_execute_node", lambda node: True)


def conv2d(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    if bias is not None or isinstance(padding, str) or not _is_worthwhile(x, weight):
        return functional.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return _Convolution.apply(x, weight, (*map(_pair, (stride, padding, dilation)), False, [0, 0], groups))


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    if bias is not None or not _is_worthwhile(x, weight):
        return functional.conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _Convolution.apply(
        x, weight, (*map(_pair, (stride, padding, dilation)), True, _pair(output_padding), groups)
    )


def is_autocasting(x: Tensor) -> bool:
    """Whether PyTorch would now convolve `x` in another dtype."""
    return TORCH.autocast(x).dtype != x.dtype


def are_ordinary(*grads: Tensor) -> bool:
    """Under vmap a backward pass gets batches of gradients, which only PyTorch's own functions can take."""
    return are_plain(*grads) and not any(map(is_vectorized, grads))


def _is_worthwhile(x: Any, weight: Any) -> bool:
    if is_compiling() or x is None or weight is None or not route(2, 2, (x, weight)):
        return False
    if not (x.is_cuda and x.requires_grad and weight.requires_grad and x.ndim == 4 and x.numel() > 0):
        return False
    return x.shape[2] * x.shape[3] >= _FEWEST_PIXELS and x.dtype == weight.dtype and not is_autocasting(x)


def _pair(value: Any) -> list[Any]:
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    return items * 2 if len(items) == 1 else items


def _is_wanted(ctx: Any, position: int) -> bool:
    """As PyTorch's own nodes do, `autograd.grad` for the latents then computes no gradients of the weights."""
    if not ctx.needs_input_grad[position]:
        return False
    node = ctx.next_functions[position][0]
    return hasattr(node, "variable") or _will_execute(node)  # It cannot be asked about a leaf.


def _convolve(x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
    if torch.is_grad_enabled() and are_ordinary(x, weight):
        return _Convolution.apply(x, weight, geometry)
    return torch.convolution(x, weight, None, *geometry)


def _gradients(grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Sequence[bool]) -> tuple[Any, Any]:
    """For `x` and for `weight`."""
    if not any(wanted):
        return None, None
    if torch.is_grad_enabled() and are_ordinary(grad, x, weight):
        return _Gradients.apply(grad, x, weight, geometry, wanted)
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [*wanted, False])
    return of_x if wanted[0] else None, of_weight if wanted[1] else None


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return _convolve(x, weight, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, weight = ctx.saved_tensors
        return (*_gradients(grad, x, weight, ctx.geometry, (_is_wanted(ctx, 0), _is_wanted(ctx, 1))), None)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Any) -> tuple[Any, Any]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, x, weight)
        ctx.geometry = geometry
        return _gradients(grad, x, weight, geometry, wanted)

    @staticmethod
    def backward(ctx: Any, on_x: Tensor | None, on_weight: Tensor | None) -> tuple[Any, ...]:
        grad, x, weight = ctx.saved_tensors
        of_grad = None
        for first, second in ((on_x, weight), (x, on_weight)):
            if first is not None and second is not None and _is_wanted(ctx, 0):
                term = _convolve(first, second, ctx.geometry)
                of_grad = term if of_grad is None else of_grad + term
        # The gradient for x does not depend on x, nor that for the weight on the weight.
        wanted = (on_weight is not None and _is_wanted(ctx, 1), on_x is not None and _is_wanted(ctx, 2))
        operands = (x if on_x is None else on_x, weight if on_weight is None else on_weight)
        return (of_grad, *_gradients(grad, *operands, ctx.geometry, wanted), None, None)
