"""The routes that a call with tensors can take. Importing this registers the operators as `torch.ops.fatops.*`.

| the call                                                   | its route                                |
|------------------------------------------------------------|------------------------------------------|
| plain tensors, and nothing watching                        | the kernels, in a Function if it records |
| torch.func, forward mode, or a gradient that no kernel has | the operator's composed form             |
| torch.onnx.export                                          | the composed form, or one ONNX node      |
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
from fatops._backends.autograd import apply_of
from fatops._backends.description import DEFINITIONS, Definition
from fatops._backends.ndarrays import run_on_ndarrays
from fatops._backends.onnx_export import export_call
from fatops._backends.schema import empty_results, schema_of
from fatops._backends.tensors import SHAPES, TORCH
from fatops._backends.tracing import PLAIN_TYPES, is_compiling, route


def _caller(otherwise: Callable[[Definition, tuple[Any, ...]], Any]) -> Callable[..., Any]:
    """A function that takes the first route if it can, and leaves any other call to `otherwise`."""

    def call(op: Definition, *arguments: Any) -> Any:
        records = None if is_compiling() else route(op.floating, op.differentiable, arguments)
        if records is not None:
            try:
                if records:
                    return op.apply_plain(*arguments[: op.floating], arguments)
                return _native.run(TORCH, op.index, arguments)
            except (_native.UnusualArgument, _native.NoImageError):
                pass
        return otherwise(op, arguments)

    return call


def _call_watched(op: Definition, arguments: tuple[Any, ...]) -> Any:
    if not isinstance(arguments[0], torch.Tensor):
        return run_on_ndarrays(op, arguments)
    if tracing.is_exporting_onnx():
        return export_call(op, arguments, _compose)
    arguments = TORCH.checked(op, arguments)
    if op.overload is not None and is_compiling():
        return op.overload(*arguments)
    if op.composed is not None and _needs_composed(op, arguments):
        return _compose(op, *arguments)
    if op.overload is not None:
        return op.overload(*arguments)
    # With no dispatcher to do it, lazy negations and autograd's lazy zeros are filled in here.
    arguments = tuple(_filled(item) if isinstance(item, torch.Tensor) else item for item in arguments)
    # An old tracer records the Function.
    records = op.shapes is not None and TORCH.wants_gradient(*arguments[: op.floating])
    return op.apply(*arguments) if records else TORCH.run(op, arguments)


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


def _run_below_autograd(op: Definition, arguments: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.overload(*op.normalised(arguments))


def _differentiate(op: Definition, arguments: tuple[Any, ...]) -> Any:
    """What the registered operator does at the dispatcher's autograd key, when the first route is closed."""
    if tracing.is_exporting_onnx():
        return export_call(op, arguments, _compose)
    arguments = TORCH.checked(op, arguments)
    if all(output.kind == "indices" for output in op.outputs):
        return _run_below_autograd(op, arguments)
    if _needs_composed(op, arguments):
        return _compose(op, *arguments)
    if is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in arguments[: op.floating]):
        return op.apply(*arguments)
    return _run_below_autograd(op, arguments)


def _register(library: Any, op: Definition) -> None:
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    library.define(schema_of(op), tags=tags)
    op.overload = getattr(torch.ops.fatops, op.name).default
    op.apply = apply_of(op, _run_below_autograd)
    library.impl(op.name, lambda *arguments: TORCH.run(op, arguments), "CompositeExplicitAutograd")
    library.impl(op.name, functools.partial(_caller(_differentiate), op), "Autograd")
    torch.library.register_fake(op.overload, lambda *arguments: empty_results(op, arguments), lib=library)
    # The gradients' operators have no composed form, so vmap loops over them.
    if op.composed is not None:
        library.impl(op.name, functools.partial(_compose, op), "FuncTorchBatchedDecomposition")


call = _caller(_call_watched)
_LIBRARY = torch.library.Library("fatops", "DEF") if hasattr(torch.library, "register_fake") else None
for _op in DEFINITIONS.values():
    # An operator's own `__call__` would import this module again on every call.
    type(_op).__call__ = call  # type: ignore[method-assign]
    _op.apply_plain = apply_of(_op)
    if _LIBRARY is not None and _op.shapes is not None:
        _register(_LIBRARY, _op)
    else:
        _op.apply = apply_of(_op, TORCH.run)
