"""Puts a node of another domain into the graph that either of PyTorch's exporters is recording."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from fatops._backends import tracing


class CustomNode:
    """A node `name`, such as "domain::type", whose attributes are integers or strings.

    Args:
        shapes, dtypes: Those of its results.
        compute: Gives the results from the inputs, since the TorchScript exporter really runs the model.
    """

    def __init__(
        self,
        name: str,
        attributes: dict[str, Any],
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[torch.dtype],
        compute: Callable[..., Sequence[Tensor]],
    ) -> None:
        self.name, self.attributes, self.shapes, self.dtypes, self.compute = name, attributes, shapes, dtypes, compute
        self.tensors: Sequence[Tensor] = ()
        self.values: Sequence[Any] = ()

    def record(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not tracing.is_jit_tracing():
            return torch.onnx.ops.symbolic_multi_out(
                self.name, inputs, self.attributes, dtypes=self.dtypes, shapes=self.shapes, version=1
            )
        first = _Result.apply(self, 0, *inputs)
        return [first, *(_Result.apply(self, place, first) for place in range(1, len(self.shapes)))]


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
            for value, tensor in zip(node.values, node.tensors):
                sizes: list[Any] = [size if is_fixed else None for size in tensor.shape]
                value.setType(torch._C.TensorType.get().with_dtype(tensor.dtype).with_sizes(sizes))
        return node.values[place]
