"""An operator that takes the arrays of any library."""

from __future__ import annotations

from typing import Any

from fatops._arguments import is_tensor
from fatops._backends.base import Backend
from fatops._backends.description import Definition
from fatops._backends.ndarrays import ndarray_backend, run_on_ndarrays

# PyTorch's back end is loaded by an import statement, the one lazy way that torch.compile can follow.


def backend_of(name: str, array: Any) -> Backend:
    if is_tensor(array):
        from fatops._backends.pytorch import TORCH

        if isinstance(array, TORCH.array_type):
            return TORCH
    return ndarray_backend(name, array)


class Operator(Definition):
    def __call__(self, *arguments: Any) -> Any:
        """Returns the output, or a tuple of them, in the library of the first argument."""
        if hasattr(arguments[0], "is_quantized"):  # `is_tensor`, without the cost of a call.
            from fatops._backends.pytorch import call

            return call(self, *arguments)
        return run_on_ndarrays(self, arguments)

    def with_saved_output(self, name: str) -> Operator:
        """The operator `name`, which is this one with a second output that the gradient needs.

        Only `record` calls it. But a tracer then writes it into a graph, which may be differentiated in its turn.
        """
        assert self.record is not None and self.composed is not None and not isinstance(self.backward, str)  # noqa: PT018
        own_record, own_backward, own_composed = self.record, self.backward, self.composed

        def record(run: Any, ctx: Any, *arguments: Any) -> tuple[Any, ...]:
            results = run(extended, arguments)
            own_record(lambda op, _: results if op is extended else results[0], ctx, *arguments)
            return results

        def composed(*arguments: Any) -> tuple[Any, ...]:
            return own_composed(*arguments), arguments[0].new_empty(0)

        extended = Operator(
            name, self.shapes, record, lambda ctx, grad, _: own_backward(ctx, grad), self.differentiable, composed
        )
        return extended
