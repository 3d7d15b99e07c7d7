"""`torch.onnx.export` with our own nodes, or with TensorRT's."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from fatops._backends import onnx_export, tracing
from fatops._backends.description import Definition, widened
from fatops._backends.schema import dtype_of
from fatops._backends.tensors import TORCH
from fatops._files import check_writable, write_whole
from fatops._ops import deform_attn
from fatops.onnx._custom_nodes import CustomNode, with_translations
from fatops.onnx._format import DOMAIN, NETWORK, PLACEHOLDER, Call, Example, complete
from fatops.reference.attention_with_torch import fused_samples, plain_samples
from fatops.sparse import Network

_TENSORRT_ATTENTION = "trt.plugins::MultiscaleDeformableAttnPlugin_TRT"
_SAMPLES: dict[str, Any] = {"deform_attn": plain_samples, "deform_attn_fused": fused_samples}
_ANY_SIZE = 8


def with_our_nodes(model: Any, args: Any, path: Path, options: dict[str, Any]) -> None:
    import onnx

    calls: list[Call | bytes] = []
    check_writable(path)
    with tempfile.TemporaryDirectory() as folder:
        draft = os.path.join(folder, "model.onnx")
        with _setting(onnx_export.WRITER, functools.partial(_write_placeholder, calls)), _setting(
            onnx_export.NETWORK_WRITER, functools.partial(_write_network, calls)
        ):
            module = _Recorded(model).eval() if isinstance(model, Network) else model
            torch.onnx.export(module, args, draft, **with_translations(options))
        graph = onnx.load(draft)
    complete(graph, calls)
    write_whole({path: graph.SerializeToString()})


def with_tensorrt_attention(model: Any, args: Any, f: Any, plugin_version: str, options: dict[str, Any]) -> Any:
    with _setting(onnx_export.WRITER, functools.partial(_write_tensorrt_attention, plugin_version)):
        return torch.onnx.export(model, args, f, **options)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], writer: Callable[..., Any]) -> Iterator[None]:
    token = variable.set(writer)
    try:
        yield
    finally:
        variable.reset(token)


class _Recorded(torch.nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, coordinates: Tensor) -> Any:
        return self.network(features, coordinates)


def _write_network(calls: list[Call | bytes], contents: bytes, run: Callable[..., Any], *inputs: Tensor) -> Any:
    """The features and coordinates of each output. One that lies on no map has coordinates of no rows."""

    def compute(features: Tensor, coordinates: Tensor) -> list[Tensor]:
        no_rows = coordinates.new_empty(0, coordinates.shape[1], dtype=torch.int32)
        return [no_rows if part is None else part for output in run(features, coordinates) for part in output]

    # An empty cloud shows the results' forms: only a dense one has any rows then.
    examples = [_example(tensor) for tensor in inputs]
    with tracing.suspended():
        forms = compute(*(torch.empty(0, *shape[1:], dtype=dtype) for shape, dtype in examples))
        shapes = [[form.shape[0] or None, *form.shape[1:]] for form in forms]
    calls.append(contents)
    dtypes = [form.dtype for form in forms]
    results = CustomNode(f"{DOMAIN}::{NETWORK}", {PLACEHOLDER: len(calls) - 1}, shapes, dtypes, compute).record(*inputs)
    return list(zip(results[::2], results[1::2]))


def _write_placeholder(calls: list[Call | bytes], op: Definition, arguments: tuple[Any, ...]) -> Any:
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
