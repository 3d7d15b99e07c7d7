"""The nodes of `ai.fatops` and their functions. This is a stored format, which docs/onnx.md describes."""

from __future__ import annotations

import io
import warnings
from typing import Any, Iterator, NamedTuple, Sequence

import torch

from fatops._backends.description import Attribute, Definition

DOMAIN = "ai.fatops"
VERSION = 1
NETWORK = "SparseNetwork"
PLACEHOLDER = "call"
"""The one attribute of a node as the exporter writes it: its place in the list of calls."""

_FIRST_IR_WITH_OVERLOADS = 10
_LEAST_OPSET = 16
_NEEDS_OVERLOADS = "this_runtime_ignores_function_overloads__use_plain_torch_onnx_export"


class Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    """An operator with an `Example` or None for each input, and the attributes' values."""

    op: Definition
    inputs: tuple[Example | None, ...]
    attributes: tuple[Any, ...]


def complete(model: Any, calls: Sequence[Call | bytes]) -> None:
    """Turns the placeholders of a ModelProto into the format's nodes, and adds their bodies.

    A call of a recorded network is the bytes of its file.
    """
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    if opset < _LEAST_OPSET:
        raise ValueError(f"opset_version must be at least {_LEAST_OPSET}, got {opset}")
    functions: dict[str, list[Any]] = {}
    bodies: dict[int, Any] = {}
    for node in [node for owner in (model.graph, *model.functions) for node in _our_nodes(owner)]:
        number = next(attribute.i for attribute in node.attribute if attribute.name == PLACEHOLDER)
        call = calls[number]
        if isinstance(call, bytes):
            _describe_network(node, call)
            continue
        if number not in bodies:
            bodies[number] = _function(call, opset)
        overloads = functions.setdefault(call.op.name, [])
        if bodies[number] not in overloads:
            overloads.append(bodies[number])
        _describe(node, call)
        node.overload = str(overloads.index(bodies[number]))
    for overloads in functions.values():
        model.functions.extend(_numbered(overloads))
    for entry in model.opset_import:
        if entry.domain == DOMAIN:
            entry.version = VERSION
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)


def _our_nodes(owner: Any) -> Iterator[Any]:
    for node in owner.node:
        if node.domain == DOMAIN:
            yield node
        for attribute in node.attribute:
            yield from _our_nodes(attribute.g)


def _describe(node: Any, call: Call) -> None:
    """The placeholder has only the inputs that are present."""
    from onnx import helper

    present = iter(list(node.input))
    node.input[:] = ["" if example is None else next(present) for example in call.inputs]
    while not node.input[-1]:
        node.input.pop()
    del node.attribute[:]
    for attribute, value in zip(call.op.attributes, call.attributes):
        if value is not None:
            node.attribute.append(helper.make_attribute(attribute.name, _stored(attribute, value)))


def _describe_network(node: Any, contents: bytes) -> None:
    from onnx import TensorProto, helper

    del node.attribute[:]
    file = helper.make_tensor("network", TensorProto.UINT8, [len(contents)], contents, raw=True)
    node.attribute.append(helper.make_attribute("network", file))


def _stored(attribute: Attribute, value: Any) -> Any:
    return str(value).rpartition(".")[2] if attribute.type == "dtype" else value


class _Composed(torch.nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        op, examples, attributes = self.call
        assert op.composed is not None
        present = iter(tensors)
        return op.composed(*(None if example is None else next(present) for example in examples), *attributes)


def _function(call: Call, opset: int) -> Any:
    """The composed form for this call's attributes and dtypes. Only its small operands' sizes are fixed."""
    import onnx

    op = call.op
    examples = {operand.name: example for operand, example in zip(op.inputs, call.inputs) if example is not None}
    first, outputs = op.inputs[0].name, [operand.name for operand in op.outputs]
    ranks = {name: len(shape) for name, (shape, _) in examples.items() if name == first or len(shape) > 2}
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would speak of an export that the user has not asked for.
        # The TorchScript exporter takes a tenth of the other's time, and a model may have dozens of bodies.
        torch.onnx.utils.export(
            _Composed(call),
            tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in examples.values()),
            file,  # type: ignore[arg-type]
            opset_version=opset,
            input_names=list(examples),
            output_names=outputs,
            dynamic_axes={name: list(range(rank)) for name, rank in ranks.items()},
        )
    body = onnx.load_from_string(file.getvalue())
    constants = [onnx.helper.make_node("Constant", [], [item.name], value=item) for item in body.graph.initializer]
    inputs, attributes = [operand.name for operand in op.inputs], [attribute.name for attribute in op.attributes]
    nodes = [*constants, *body.graph.node]
    return onnx.helper.make_function(DOMAIN, op.name, inputs, outputs, nodes, body.opset_import, attributes)


def _numbered(overloads: list[Any]) -> list[Any]:
    """A runtime that ignores overloads gives every node the first or the last function, so those must not load."""
    from onnx import helper

    for number, function in enumerate(overloads):
        function.overload = str(number)
    if len(overloads) == 1:
        return overloads
    like = overloads[0]
    nodes = [helper.make_node(_NEEDS_OVERLOADS, like.input[:1], like.output, domain=DOMAIN)]
    signature = (DOMAIN, like.name, like.input, like.output, nodes, [helper.make_opsetid(DOMAIN, VERSION)])
    first, last = (helper.make_function(*signature, like.attribute, overload=name) for name in ("first", "last"))
    return [first, *overloads, last]
