"""What a call does while `torch.onnx.export` records it, under either exporter. docs/onnx.md has the formats."""

from __future__ import annotations

import contextlib
import warnings
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from fatops import _native
from fatops._backends import tracing
from fatops._backends.description import Definition
from fatops._backends.tensors import SHAPES, TORCH

WRITER: ContextVar[Callable[[Definition, tuple[Any, ...]], Any] | None] = ContextVar("writer", default=None)
"""`fatops.onnx` sets this to write a call as one node. It gives the results, or None to ask for the standard nodes."""

NETWORK_WRITER: ContextVar[Callable[..., Any] | None] = ContextVar("network_writer", default=None)
"""The same for a recorded network, which has no standard nodes."""

_C: Any = torch._C
_FunctionMode: Any = getattr(torch.overrides, "TorchFunctionMode", object)
_FILTERS = ("f", "fu", "fd")
_NEUTRAL = {"add": 0, "radd": 0, "sub": 0, "mul": 1, "rmul": 1, "div": 1, "truediv": 1}
_SCATTER_ADD_OPSET = 16


def is_exported(op: Definition) -> bool:
    """Whether it is a dense operator with a composed form. adapters/onnxruntime has a kernel for each of those."""
    is_dense = all(operand.kind in ("floats", "table") for operand in (*op.inputs, *op.outputs))
    return is_dense and op.composed is not None and op.family != "sparse_conv"


def export_call(op: Definition, arguments: Sequence[Any], compose: Callable[..., Any]) -> Any:
    """The results of a call, from operations that the exporter can write. `compose` runs the composed form."""
    if not is_exported(op):
        refuse_onnx_export(f"fatops::{op.name}", _refusal(op))
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        # The composed forms read only sizes that a model cannot vary, such as a filter's.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        arguments = TORCH.checked(op, _with_constant_attributes(op, list(arguments)))
        if tracing.is_jit_tracing():
            with tracing.suspended():
                _native.check(SHAPES, op.index, arguments)
            if op.name == "flow_projection":
                arguments = (_BeforeScatterAdd.apply(arguments[0]), *arguments[1:])
            if hasattr(_WithoutIdentities, "__enter__"):  # From PyTorch 1.13.
                stack.enter_context(_WithoutIdentities())
        writer = WRITER.get()
        results = None if writer is None else writer(op, arguments)
        return compose(op, *arguments) if results is None else results


def refuse_onnx_export(name: str, reason: str) -> None:
    """Raises if this call is being exported."""
    if tracing.is_exporting_onnx():
        raise NotImplementedError(f"{name} cannot be exported to ONNX: {reason}")


def export_into(output: Tensor, result: Tensor, resize: bool = False) -> None:
    """Makes the caller's tensor stand for `result` in the graph."""
    if tracing.is_jit_tracing():
        if output._base is not None:
            refuse_onnx_export("A result that is written into a view", "the exporter would not update the view's base")
        result = result.to(output.dtype)
        # This tracer forgets a resized tensor, and a copy would keep the example's size.
        with tracing.suspended():
            (output.resize_(result.shape) if resize else output).detach().copy_(result)
        _C._set_value_trace(output, _C._get_value_trace(result))
    elif resize:
        output.set_(result.to(output.dtype))  # type: ignore[call-overload]
    else:
        output.copy_(result)


def _refusal(op: Definition) -> str:
    if op.family in ("boxes", "points"):
        return "the box and point operators have no form in standard nodes. Export the model without this step"
    if op.family != "sparse_conv":
        return "it is part of a gradient. Export the forward pass only"
    return "sparse maps depend on the coordinates' values. Export the result of fatops.sparse.record instead"


def _with_constant_attributes(op: Definition, arguments: list[Any]) -> list[Any]:
    """An attribute is a constant of the graph, so level sizes that follow the input's size become operands."""
    names = [operand.name for operand in op.inputs]
    filters = [item for name, item in zip(names, arguments) if name in _FILTERS and isinstance(item, Tensor)]
    for place, (attribute, value) in enumerate(zip(op.attributes, arguments[len(names) :]), len(names)):
        items = list(_flat(value))
        if not any(_may_vary(item, filters) for item in items):
            continue
        if attribute.name.startswith("listed_"):
            name = attribute.name[len("listed_") :]
            table = torch.stack([_as_scalar(item) for item in items])
            arguments[names.index(name)] = table.view(-1, 2) if name == "spatial_shapes" else table
            arguments[place] = None
        elif tracing.is_jit_tracing():
            raise _not_constant(attribute.name)
        else:  # Reading a symbolic size fixes it in the model's inputs too.
            fixed = [float(item) if attribute.type == "real" else int(item) for item in items]
            arguments[place] = fixed if isinstance(value, (list, tuple)) else fixed[0]
    return arguments


def expect_constants(filters: Sequence[Any], **values: Any) -> None:
    """For a function that reads its `values` itself, after which the exporter cannot tell where they came from."""
    if not tracing.is_exporting_onnx() or not tracing.is_jit_tracing():
        return
    tensors = [taps for taps in filters if isinstance(taps, Tensor)]
    for name, value in values.items():
        if any(_may_vary(item, tensors) for item in _flat(value)):
            raise _not_constant(name)


def _not_constant(name: str) -> ValueError:
    return ValueError(
        f"{name} must be plain numbers to be exported to ONNX, got one that was worked out from a tensor. If it is the "
        "same for every input, convert it with int() or float()"
    )


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _flat(item)
    else:
        yield value


def _as_scalar(item: Any) -> Tensor:
    return item.to("cpu", torch.int64) if isinstance(item, Tensor) else torch.full((), item, dtype=torch.int64)


def _may_vary(item: Any, filters: list[Tensor]) -> bool:
    """Whether a number may differ for other inputs. One that comes from the size of a filter does not."""
    if not isinstance(item, Tensor) or not tracing.is_jit_tracing():
        return isinstance(item, Tensor) or type(item).__name__ in ("SymInt", "SymFloat")
    fixed = {_C._get_value_trace(taps).unique() for taps in filters}
    waiting = [_C._get_value_trace(item)]
    seen: set[int] = set()
    while waiting:
        node = waiting.pop().node()
        if node.kind() == "prim::Param":
            return True
        sources = {value.unique(): value for value in node.inputs() if value.unique() not in seen}
        if node.kind() != "aten::size" or next(node.inputs()).unique() not in fixed:
            seen.update(sources)
            waiting += sources.values()
    return False


class _WithoutIdentities(_FunctionMode):
    """Keeps x + 0 and x * 1 out of a trace.

    The TorchScript exporter fails on them inside an autograd Function, which is where projects call their extensions.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        neutral = _NEUTRAL.get(function.__name__.strip("_"))
        if neutral is not None and isinstance(args[1], (int, float)) and args[1] == neutral:
            return args[0].to(torch.result_type(*args))
        return function(*args, **(kwargs or {}))


class _BeforeScatterAdd(torch.autograd.Function):
    """The identity. For an early opset, the TorchScript exporter writes a scatter that drops repeated indices."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def symbolic(graph: Any, value: Any) -> Any:
        if getattr(graph, "opset", 0) < _SCATTER_ADD_OPSET:
            raise ValueError(
                f"fatops.flow_projection needs an opset_version of at least {_SCATTER_ADD_OPSET} and PyTorch 1.13, "
                f"got {getattr(graph, 'opset', torch.__version__)}"
            )
        return value
