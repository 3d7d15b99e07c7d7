"""Puts a node of another domain into the graph that either of PyTorch's exporters is recording."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from fatops._backends import tracing


class CustomNode:
    """A node `name`, such as "domain::type", whose attributes are integers or strings.

    Args:
        shapes, dtypes: Those of its results. A first size that depends on the inputs' values is None.
        compute: Gives the results from the inputs, since the TorchScript exporter really runs the model.
    """

    def __init__(
        self,
        name: str,
        attributes: dict[str, Any],
        shapes: Sequence[Sequence[int | None]],
        dtypes: Sequence[torch.dtype],
        compute: Callable[..., Sequence[Tensor]],
    ) -> None:
        self.name, self.attributes, self.shapes, self.dtypes, self.compute = name, attributes, shapes, dtypes, compute
        self.tensors: Sequence[Tensor] = ()
        self.values: Sequence[Any] = ()

    def record(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not tracing.is_jit_tracing():
            shapes = [[_some_size(inputs[0]) if size is None else size for size in shape] for shape in self.shapes]
            results = torch.onnx.ops.symbolic_multi_out(
                self.name, inputs, self.attributes, dtypes=self.dtypes, shapes=shapes, version=1
            )
            return [
                _with_own_rows()(result) if shape and shape[0] is None else result
                for result, shape in zip(results, self.shapes)
            ]
        first = _Result.apply(self, 0, *inputs)
        return [first, *(_Result.apply(self, place, first) for place in range(1, len(self.shapes)))]


def with_translations(options: dict[str, Any]) -> dict[str, Any]:
    """The options of `torch.onnx.export`, with what the newer exporter needs for nodes of unknown sizes."""
    if not hasattr(torch.onnx, "ops"):
        return options

    def identity(tensor):  # type: ignore[no-untyped-def] # noqa: ANN001, ANN202 (the exporter evaluates annotations)
        from onnxscript import opset18

        return opset18.Identity(tensor)

    table = {**(options.get("custom_translation_table") or {}), _with_own_rows(): identity}
    return {**options, "custom_translation_table": table}


def _some_size(like: Tensor) -> Any:
    """A symbol about which the exporter can assume nothing. Its value is wrong, so `_with_own_rows` hides it."""
    size = like.sum().long().item()
    torch._check(size >= 0)
    return size


@functools.lru_cache(maxsize=None)
def _with_own_rows() -> Any:
    """The identity, as an operator whose result has a new symbol for its rows. The file then reads them from it."""
    name = "fatops_onnx::with_own_rows"
    torch.library.define(name, "(Tensor tensor) -> Tensor")
    torch.library.register_fake(
        name, lambda tensor: tensor.new_empty(torch.library.get_ctx().new_dynamic_size(), *tensor.shape[1:])
    )
    return torch.ops.fatops_onnx.with_own_rows.default


class _Result(torch.autograd.Function):
    """One result of a node, which the first result writes. Inside another Function, the exporter fails on tuples."""

    @staticmethod
    def forward(ctx: Any, node: CustomNode, place: int, *inputs: Tensor) -> Tensor:
        if place == 0:
            with tracing.suspended():
                node.tensors = node.compute(*inputs)
        result = node.tensors[place]
        traced = inputs[0].new_empty(0, dtype=result.dtype)  # The tracer takes an unknown result for a constant.
        with tracing.suspended():
            return traced.set_(result)  # type: ignore[call-overload]

    @staticmethod
    def symbolic(graph: Any, node: CustomNode, place: int, *inputs: Any) -> Any:
        if place == 0:
            typed = {f"{name}_{'s' if isinstance(item, str) else 'i'}": item for name, item in node.attributes.items()}
            values = graph.op(node.name, *inputs, outputs=len(node.shapes), **typed)
            node.values = values if len(node.shapes) > 1 else [values]
            # The exporter takes any size that it is given for a constant, and a model's convolutions may need some.
            is_fixed = all(None not in (value.type().varyingSizes() or [None]) for value in inputs)
            for value, tensor, shape in zip(node.values, node.tensors, node.shapes):
                known = [is_fixed and size is not None for size in shape]
                sizes: list[Any] = [size if is_known else None for size, is_known in zip(tensor.shape, known)]
                value.setType(torch._C.TensorType.get().with_dtype(tensor.dtype).with_sizes(sizes))
        return node.values[place]
