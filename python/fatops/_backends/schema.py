"""An operator's description in the terms of PyTorch's dispatcher: its schema, and its results on fake tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops._backends.description import Attribute, Definition, Result

_TYPES = {"integer": "SymInt", "real": "float", "boolean": "bool", "choice": "str", "dtype": "ScalarType"}


def schema_of(op: Definition) -> str:
    """adapters/libtorch/operators.cpp follows the same rule, so that exported models load there."""
    parameters = [f"Tensor{'?' * operand.is_optional} {operand.name}" for operand in op.inputs]
    parameters += map(_parameter, op.attributes)
    if op.takes_wanted:
        parameters.append("bool[]? wanted")
    results = ", ".join(["Tensor"] * len(op.outputs))
    return f"{op.name}({', '.join(parameters)}) -> {results if len(op.outputs) == 1 else f'({results})'}"


def _parameter(attribute: Attribute) -> str:
    suffix = "[]" * (attribute.length != 1) + "?" * (attribute.default is None)
    return f"{_TYPES[attribute.type]}{suffix} {attribute.name}"


def empty_results(op: Definition, arguments: tuple[Any, ...]) -> Any:
    """Uninitialised results by the operator's shape rule. An absent one is None."""
    assert op.shapes is not None
    arguments = op.normalised(arguments)
    first = arguments[0]
    for operand, tensor in zip(op.inputs, arguments):
        if tensor is not None and operand.kind != "table" and tensor.device != first.device:
            raise ValueError(f"{operand.name} must be on {first.device}, got {tensor.device}")
    wanted = (arguments[-1] if op.takes_wanted else None) or [True] * len(op.outputs)
    results = tuple(
        _empty(first, result) if result is not None and (is_wanted or not operand.is_optional) else None
        for operand, result, is_wanted in zip(op.outputs, op.shapes(*arguments), wanted)
    )
    return results[0] if len(results) == 1 else results


def dtype_of(result: Result, first: Tensor) -> torch.dtype:
    return getattr(torch, result.dtype) if isinstance(result.dtype, str) else result.dtype or first.dtype


def _empty(first: Tensor, result: Result) -> Tensor:
    layout = torch.channels_last if result.channels_last else torch.contiguous_format
    return torch.empty(result.shape, dtype=dtype_of(result, first), device=first.device, memory_format=layout)
