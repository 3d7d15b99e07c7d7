"""Merges a graph's elementwise steps into the products before them, and otherwise into each other.

A step takes over the work of one that nothing else reads, which is then no longer needed.
"""

from __future__ import annotations

import collections
from typing import Any, Counter, Sequence

import torch

from fatops.sparse._recording.graph import Graph, Line, Term, Value, Weight

_MAX_PROGRAM = 8
_SWAPPED = {
    "add": "add",
    "multiply": "multiply",
    "subtract": "subtract_from",
    "divide": "divide_into",
    "maximum": "maximum",
    "minimum": "minimum",
}


def fuse(graph: Graph, outputs: Sequence[Value]) -> list[Line]:
    """Returns the lines that remain."""
    lines = graph.needed_for(outputs)
    readers: Counter[Line] = collections.Counter([*outputs, *(read for line in lines for read in line.inputs())])
    for line in lines:
        if isinstance(line, Value) and line.kind == "pointwise":
            _fuse_step(line, readers)
    return graph.needed_for(outputs)


def _fuse_step(step: Value, readers: Counter[Line]) -> None:
    program = step.attributes["program"]

    def is_free(term: Term) -> bool:
        """Whether the step may take over what computes the term's operand."""
        source = term.operand
        is_whole = isinstance(source, Value) and source.channels == step.attributes["channels"]
        return is_whole and term.table is None and readers[source] == 1

    function, source, table = program[0]
    if table is not None and _is_copy(source) and source.attributes["program"][0].table is None:
        original = source.attributes["program"][0].operand
        if isinstance(original, Value) and readers[source] == 1:
            program[0] = Term(function, original, table)
    may_swap = len(program) == 2 and program[1].function in _SWAPPED and is_free(program[1])
    if may_swap and (not is_free(program[0]) or _merit(program[1].operand) > _merit(program[0].operand)):
        program[:] = Term("load", program[1].operand), Term(_SWAPPED[program[1].function], program[0].operand)
    if len(program) == 2 and is_free(program[1]) and _is_copy(program[1].operand):
        program[1] = program[1].operand.attributes["program"][0]._replace(function=program[1].function)
    if not is_free(program[0]):
        return
    source = program[0].operand
    if source.kind == "pointwise" and "fold" not in source.attributes:
        if len(source.attributes["program"]) + len(program) - 1 <= _MAX_PROGRAM:
            program[:1] = source.attributes["program"]
    elif source.kind == "convolve" and len(program) == 2 and step.dtype == source.dtype:
        changes = _in_epilogue(source, program[1])
        if changes is not None:
            step.kind, step.attributes = "convolve", {**source.attributes, **changes}


def _merit(source: Value) -> int:
    """How much it is worth to continue from `source`, and to read the other operand from memory."""
    if source.kind == "convolve":
        return 0 if source.attributes.keys() & {"residual", "activation"} else 2
    return int(source.kind == "pointwise" and not _is_copy(source))


def _is_copy(value: Value) -> bool:
    return value.kind == "pointwise" and len(value.attributes["program"]) == 1 and "fold" not in value.attributes


def _in_epilogue(product: Value, term: Term) -> dict[str, Any] | None:
    """The attributes with which `product` also applies `term`, if there are any."""
    own, (function, operand, table) = product.attributes, term
    is_constant = isinstance(operand, torch.Tensor)
    if "activation" in own:
        return {} if function == own["activation"] == "relu" else None
    if function == "relu":
        return {"activation": function}
    if function == "leaky_relu" and is_constant and len(operand) == 1 and operand.isfinite().all():
        return {"activation": function, "slope": operand}
    if function == "add" and is_constant:
        return {"bias": (operand + own.get("bias", 0)).expand(product.channels)}
    if "residual" in own:
        return None
    if function == "multiply" and is_constant:
        weight = Weight(own["weight"].tensor, own["weight"].scale * operand)
        largest = weight.tensor.abs().flatten(0, -2).amax(0).double().cpu() * weight.scale.abs()
        if not largest.max() < torch.finfo(product.dtype).max:
            return None
        return {"weight": weight, **({"bias": own["bias"] * operand} if "bias" in own else {})}
    if function == "add" and table is None and (operand.channels, operand.dtype) == (product.channels, product.dtype):
        return {"residual": operand} if operand.kind != "input" else None
    return None
