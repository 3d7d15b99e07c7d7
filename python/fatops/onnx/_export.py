"""`torch.onnx.export` with our own nodes, or with TensorRT's."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor

from fatops._backends import onnx_export, tracing
from fatops._backends.description import Definition, widened
from fatops._backends.schema import dtype_of
from fatops._backends.tensors import TORCH
from fatops._files import check_writable, write_whole
from fatops._ops import deform_attn
from fatops.onnx._custom_nodes import CustomNode
from fatops.onnx._format import DOMAIN, PLACEHOLDER, Call, Example, complete

_TENSORRT_ATTENTION = "trt.plugins::MultiscaleDeformableAttnPlugin_TRT"
_SAMPLES: dict[str, Any] = {"deform_attn": deform_attn.plain_samples, "deform_attn_fused": deform_attn.fused_samples}
_ANY_SIZE = 8


def with_our_nodes(model: Any, args: Any, path: Path, options: dict[str, Any]) -> None:
    import onnx

    calls: list[Call] = []
    check_writable(path)
    with tempfile.TemporaryDirectory() as folder:
        draft = os.path.join(folder, "model.onnx")
        _export_with(functools.partial(_write_placeholder, calls), model, args, draft, options)
        graph = onnx.load(draft)
    complete(graph, calls)
    write_whole({path: graph.SerializeToString()})


def with_tensorrt_attention(model: Any, args: Any, f: Any, plugin_version: str, options: dict[str, Any]) -> Any:
    return _export_with(functools.partial(_write_tensorrt_attention, plugin_version), model, args, f, options)


def _export_with(writer: Callable[..., Any], model: Any, args: Any, f: Any, options: dict[str, Any]) -> Any:
    token = onnx_export.WRITER.set(writer)
    try:
        return torch.onnx.export(model, args, f, **options)
    finally:
        onnx_export.WRITER.reset(token)


def _write_placeholder(calls: list[Call], op: Definition, arguments: tuple[Any, ...]) -> Any:
    assert op.shapes is not None
    inputs, attributes = arguments[: len(op.inputs)], arguments[len(op.inputs) :]
    call = Call(op, tuple(None if tensor is None else _example(tensor) for tensor in inputs), attributes)
    if call not in calls:
        calls.append(call)

    def compute(*tensors: Tensor) -> Any:
        results = TORCH.run(op, arguments)
        return results if len(op.outputs) > 1 else [results]

    rules = op.shapes(*arguments)[: len(op.outputs)]
    shapes, dtypes = [rule.shape for rule in rules], [dtype_of(rule, inputs[0]) for rule in rules]
    node = CustomNode(f"{DOMAIN}::{op.name}", {PLACEHOLDER: calls.index(call)}, shapes, dtypes, compute)
    results = node.record(*(tensor for tensor in inputs if tensor is not None))
    return tuple(results) if len(results) > 1 else results[0]


def _example(tensor: Tensor) -> Example:
    """Reading a symbolic size would fix it, so this takes the size that it has in the example, if any."""
    with tracing.suspended():
        sizes = [size if isinstance(size, int) else size.node.hint or _ANY_SIZE for size in tensor.shape]
    return Example(tuple(sizes), tensor.dtype)


def _write_tensorrt_attention(version: str, op: Definition, arguments: tuple[Any, ...]) -> Tensor | None:
    """The node has no discrete or ragged form. It gets fp32, since in fp16 it would also locate and sum in fp16."""
    value = arguments[0]
    if op.name not in _SAMPLES or value.dtype == torch.float64:
        return None
    locations, weights, points, discrete = _SAMPLES[op.name](*arguments)
    if discrete or len(set(points.counts)) > 1:
        return None
    samples = (*weights.shape[:3], len(points.counts), points.counts[0])
    shape = (*samples[:3], value.shape[3])

    def compute(*inputs: Tensor) -> list[Tensor]:
        return [deform_attn.ms_deform_attn(*inputs).unflatten(2, inputs[0].shape[2:])]

    node = CustomNode(_TENSORRT_ATTENTION, {"plugin_version": version}, [shape], [torch.float32], compute)
    tables = points.shapes.int(), points.starts.int()
    (output,) = node.record(widened(value), *tables, locations.reshape(*samples, 2), weights.reshape(samples))
    return output.flatten(2).to(value.dtype)
