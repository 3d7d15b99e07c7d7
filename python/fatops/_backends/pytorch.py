"""The routes that a call with tensors can take. Importing this registers the operators as `torch.ops.fatops.*`.

| the call                                                   | its route                                |
|------------------------------------------------------------|------------------------------------------|
| plain tensors, and nothing watching                        | the kernels, in a Function if it records |
| torch.func, forward mode, or a gradient that no kernel has | the operator's composed form             |
| a compiler, a tracer, a mode, or any unusual argument      | the registered operator                  |

The dispatcher takes longer than many kernels, which is why plain tensors avoid it.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import is_grad_enabled

from fatops import _native
from fatops._backends import tracing
from fatops._backends.description import DEFINITIONS, Definition
from fatops._backends.schema import empty_results, schema_of
from fatops._backends.tensors import SHAPES, TORCH
from fatops._backends.tracing import PLAIN_TYPES, is_vectorized, is_watched

_CAN_REGISTER = hasattr(torch.library, "register_fake")
_NO_GRADIENTS = (None,) * 24  # Autograd ignores those beyond the arguments.


def call(op: Definition, arguments: tuple[Any, ...], otherwise: Callable[..., Any] | None = None) -> Any:
    """Takes the first route if it can, and leaves any other call to `otherwise`."""
    if not is_watched():
        records = False
        position = 0
        for tensor in arguments[: op.floating]:
            if tensor is not None:
                if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
                    break
                if tensor.requires_grad and is_grad_enabled():
                    if position >= op.differentiable or is_vectorized(arguments[0]):
                        break
                    records = True
            position += 1  # noqa: SIM113 (quicker than enumerate)
        else:
            try:
                return op.apply(*arguments) if records else TORCH.run(op, arguments)
            except _native.UnusualArgument:
                pass
    return (otherwise or _call_watched)(op, TORCH.checked(op, arguments))


def _call_watched(op: Definition, arguments: tuple[Any, ...]) -> Any:
    if op.overload is not None and tracing.is_compiling():
        return op.overload(*arguments)
    if op.composed is not None and _needs_composed(op, arguments):
        return _compose(op, *arguments)
    if op.overload is not None:
        return op.overload(*arguments)
    # With no dispatcher to do it, lazy negations and autograd's lazy zeros are filled in here.
    arguments = tuple(_filled(item) if isinstance(item, torch.Tensor) else item for item in arguments)
    # An old tracer records the Function.
    return op.apply(*arguments) if op.shapes is not None else TORCH.run(op, arguments)


def _filled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_neg()


def _needs_composed(op: Definition, arguments: tuple[Any, ...]) -> bool:
    if tracing.is_transforming() or tracing.have_tangents(*arguments[: op.floating]):
        return True
    others = arguments[op.differentiable : op.floating]
    return is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in others)


def checked_in_full(op: Definition, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The plain form of arguments that no kernel will see, once they have passed the kernels' checks."""
    arguments = TORCH.checked(op, arguments)
    first = arguments[0]
    if type(first) in PLAIN_TYPES and not first.is_meta and not tracing.is_recording_graph():
        _native.check(SHAPES, op.index, arguments)
    return arguments


def _compose(op: Definition, *arguments: Any) -> Any:
    if op.composed is None or op.shapes is None:
        raise NotImplementedError(f"fatops::{op.name} has no jvp; apply the transform to the whole forward call")
    arguments = checked_in_full(op, arguments)
    with torch.autocast("cuda" if arguments[0].is_cuda else "cpu", enabled=False):
        results = op.composed(*arguments)
    first, *others = results if len(op.outputs) > 1 else [results]
    # A new tensor in the kernels' layout, since the caller may take a view of it or write to it.
    if op.shapes(*arguments)[0].channels_last:
        first = first.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
    else:
        first = first.clone(memory_format=torch.contiguous_format)
    return (first, *others) if others else first


def _function(op: Definition, run: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd Function that computes through `run`."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        return run(op, arguments)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        # Unlike `once_differentiable`, this also raises if only saved inputs need gradients.
        if isinstance(op.backward, str):
            raise RuntimeError(op.backward)
        return op.backward(ctx, *grads) + _NO_GRADIENTS

    recorder = forward if op.record is None else functools.partial(op.record, run)
    methods = {"forward": staticmethod(recorder), "backward": staticmethod(backward)}
    function: Any = type(f"fatops_{op.name}", (torch.autograd.Function,), methods)
    # Its own `apply` takes microseconds to look for torch.func's transforms, which never come this way.
    base: Any = super(torch.autograd.Function, function) if _CAN_REGISTER else function
    return base.apply


def _run_below_autograd(op: Definition, arguments: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.overload(*op.normalised(arguments))


def _differentiate(op: Definition, arguments: tuple[Any, ...]) -> Any:
    """What the registered operator does at the dispatcher's autograd key, when the first route is closed."""
    if _needs_composed(op, arguments):
        return _compose(op, *arguments)
    if is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in arguments[: op.floating]):
        return op.apply_registered(*arguments)
    return _run_below_autograd(op, arguments)


def _register(library: Any, op: Definition) -> None:
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    library.define(schema_of(op), tags=tags)
    op.overload = getattr(torch.ops.fatops, op.name).default
    op.apply_registered = _function(op, _run_below_autograd)
    library.impl(op.name, lambda *arguments: TORCH.run(op, arguments), "CompositeExplicitAutograd")
    library.impl(op.name, lambda *arguments: call(op, arguments, _differentiate), "Autograd")
    torch.library.register_fake(op.overload, lambda *arguments: empty_results(op, arguments), lib=library)
    # The gradients' operators have no composed form, so vmap loops over them.
    if op.composed is not None:
        library.impl(op.name, functools.partial(_compose, op), "FuncTorchBatchedDecomposition")


_LIBRARY = torch.library.Library("fatops", "DEF") if _CAN_REGISTER else None
for _op in DEFINITIONS.values():
    _op.apply = _function(_op, TORCH.run)
    if _LIBRARY is not None and _op.shapes is not None:
        _register(_LIBRARY, _op)
