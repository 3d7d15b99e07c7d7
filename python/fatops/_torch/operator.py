"""One definition of an operator for autograd, tracing and torch.compile.

A registered operator costs 10 to 15 microseconds more per call than a direct one, which is more than many kernels
take. So plain tensors go straight to the kernels, and everything that watches PyTorch's dispatcher gets the registered
operator: a tracer would otherwise record only the allocation of the results.
"""

from __future__ import annotations

import math
import re
import sys
from typing import Any, Callable

import torch
from torch.autograd import forward_ad

from fatops._backend import Backend
from fatops._torch.backend import OPERATORS, SHAPES, TORCH

_CAN_REGISTER = hasattr(torch.library, "custom_op")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_LARGEST_FLOAT = sys.float_info.max


if _CAN_REGISTER:
    from torch._C import (
        _are_functorch_transforms_active,
        _get_tracing_state,
        _is_torch_function_mode_enabled,
        _len_torch_dispatch_stack,
    )
    from torch.compiler import is_dynamo_compiling


def _is_watched() -> bool:
    """Dynamo answers the first question itself. The other compilers and tracers show in the rest."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _get_tracing_state() is not None
    )


def are_plain(*tensors: Any) -> bool:
    """Whether each is None or an ordinary tensor, and nothing but autograd needs to see what is done with them."""
    if (_is_watched() if _CAN_REGISTER else torch.jit.is_tracing()) or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator takes twice as long)
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_neg()):
            return False
    return True


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` only adds the handling of functorch transforms, which are watched, and takes microseconds."""
    base: Any = super(torch.autograd.Function, function) if _CAN_REGISTER else function
    return base.apply


def _swap_clamp(inputs: tuple[Any, ...], position: int | None, old: float, new: float) -> tuple[Any, ...]:
    """AOTInductor cannot load a model with an infinite argument, so the registered operators take the largest float."""
    if position is None or inputs[position] != old:
        return inputs
    return (*inputs[:position], new, *inputs[position + 1 :])


def save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    return


def refuse_gradient(message: str) -> Callable[..., Any]:
    """A backward that raises. Unlike `once_differentiable`, it also does if only saved inputs need gradients."""

    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(message)

    return backward


class Operator:
    """Makes a function of `fatops._compute` differentiable, and registers it as `torch.ops.fatops.<its name>`.

    `save(ctx, inputs, output)` and `backward(ctx, *grads)` are as for `torch.library.register_autograd`, except that
    `backward` may leave off the Nones at the end. A result that was not asked for is None or an empty tensor.
    """

    def __init__(
        self, compute: Callable[..., Any], schema: str, save: Callable[..., None], backward: Callable[..., Any]
    ) -> None:
        name = compute.__name__
        parameters = re.split(r",\s*", schema[1 : schema.index(")")].strip())
        self._compute = compute
        self._tensor_positions = tuple(index for index, text in enumerate(parameters) if text.startswith("Tensor"))
        self._clamp = parameters.index("float clamp") if "float clamp" in parameters else None

        def as_given(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return _swap_clamp(inputs, self._clamp, _LARGEST_FLOAT, math.inf)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = compute(TORCH, *inputs)
            save(ctx, inputs, output)
            return output

        def padded_backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            gradients = backward(ctx, *grads)
            return gradients + (None,) * (len(parameters) - len(gradients))

        def kernel(backend: Backend) -> Callable[..., Any]:
            def run(*inputs: Any) -> Any:
                output = compute(backend, *as_given(inputs))
                if isinstance(output, tuple):
                    return tuple(inputs[0].new_empty(0) if item is None else item for item in output)
                return output

            return run

        methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)}
        self._apply = direct_apply(type(f"fatops_{name}", (torch.autograd.Function,), methods))
        if _CAN_REGISTER:
            definition = torch.library.custom_op(f"fatops::{name}", kernel(TORCH), mutates_args=(), schema=schema)
            definition.register_fake(kernel(SHAPES))
            definition.register_autograd(
                padded_backward, setup_context=lambda ctx, inputs, output: save(ctx, as_given(inputs), output)
            )
            self._overload = getattr(torch.ops.fatops, name).default
        OPERATORS[name] = self

    def _registered(self, *inputs: Any) -> Any:
        return self._overload(*_swap_clamp(inputs, self._clamp, math.inf, _LARGEST_FLOAT))

    def __call__(self, *inputs: Any) -> Any:
        if _CAN_REGISTER and _is_watched():
            return self._registered(*inputs)
        recorded = False
        for position in self._tensor_positions:
            tensor = inputs[position]
            if tensor is None:
                continue
            if type(tensor) not in _PLAIN_TYPES and _CAN_REGISTER:
                return self._registered(*inputs)
            if tensor.is_neg():  # A lazy negation, which DLPack would drop.
                return self(*inputs[:position], tensor.resolve_neg(), *inputs[position + 1 :])
            recorded = recorded or tensor.requires_grad
        if _CAN_REGISTER and inputs[0].is_meta:
            return self._registered(*inputs)
        # An old tracer records the Function. In forward mode it raises, where a direct call would drop the tangents.
        if (recorded and torch.is_grad_enabled()) or not _CAN_REGISTER or forward_ad._current_level >= 0:
            return self._apply(*inputs)
        return self._compute(TORCH, *inputs)
