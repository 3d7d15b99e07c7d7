"""An operator as an autograd Function."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, Callable

import torch

from fatops import _native
from fatops._arguments import frozen
from fatops._backends.description import Definition
from fatops._backends.tensors import TORCH, direct_apply
from fatops._backends.tracing import CAN_HIDE_TABLES, keeps_graph, route_gradient

_NO_GRADIENTS = (None,) * 24  # Autograd ignores those beyond the arguments.
Run = Callable[[Definition, Any], Any]


def apply_of(op: Definition, run: Run | None = None) -> Callable[..., Any]:
    """The `apply` of a Function that takes the operator's arguments and computes through `run`.

    With no `run` it goes straight to the kernels. It then takes only the floating-point inputs and a tuple of all the
    arguments, because autograd spends time on each one that it is given.
    """
    forward, backward, node = _by_own_rule(op, run) if op.adjoint is None else _by_adjoint(op, op.adjoint, run)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"fatops_{op.name}", (torch.autograd.Function,), methods)
    return function.apply if run == TORCH.run else direct_apply(function, node)


def _by_own_rule(op: Definition, run: Run | None) -> tuple[Any, ...]:
    record, derivative, compute = op.record, op.backward, run or TORCH.run

    def forward(ctx: Any, *given: Any) -> Any:
        arguments = given[-1] if run is None else given
        return compute(op, arguments) if record is None else record(compute, ctx, *arguments)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        # Unlike `once_differentiable`, this also raises if only saved inputs need gradients.
        if isinstance(derivative, str):
            raise RuntimeError(derivative)
        return derivative(ctx, *grads) + _NO_GRADIENTS

    return forward, backward, None


def _by_adjoint(op: Definition, adjoint: Any, run: Run | None) -> tuple[Any, ...]:
    names = [*(operand.name for operand in op.inputs), *(item.name for item in op.attributes), op.outputs[0].name]
    saved = [names.index(operand.name) for operand in adjoint.inputs[1:]]
    tensors_of, floats_of = _picker(saved), _picker([place for place in saved if place < op.floating])
    given_of = _picker([names.index(item.name) for item in adjoint.attributes if item.name in names])
    takes_pairs = any(item.length > 1 for item in adjoint.attributes)
    attributes_of = (lambda arguments: frozen(given_of(arguments))) if takes_pairs else given_of
    typed = [names.index(item.name[: -len("_dtype")]) for item in adjoint.attributes if item.name not in names]
    index, adjoint_index, count = op.index, adjoint.index, len(names) - 1
    no_gradients = (None,) * (op.floating + 1 - len(adjoint.outputs))
    has_tables = CAN_HIDE_TABLES and any(operand.kind == "indices" for operand in op.inputs)

    def forward(ctx: Any, *given: Any) -> Any:
        arguments = given[-1] if run is None else given
        output = _native.run(TORCH, index, arguments) if run is None else run(op, arguments)
        # Setting `to_save` is all that `save_for_backward` does.
        if len(arguments) <= count:
            ctx.to_save, ctx.others = tensors_of((*arguments, output)), attributes_of(arguments)
        else:  # `run_plain` has appended the tables.
            ctx.to_save, ctx.others = floats_of(arguments), arguments[-1]
        for place in typed:
            ctx.others += (arguments[place].dtype if ctx.needs_input_grad[place] else None,)
        return output

    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return adjoint(grad, *ctx.saved_tensors, *ctx.others, ctx.needs_input_grad) + _NO_GRADIENTS

    def plain_backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        arguments = (grad, *ctx.saved_tensors, *ctx.others, ctx.needs_input_grad)
        if has_tables and not keeps_graph():
            ctx.others = None  # Or a loss that is kept would hold them.
        if route_gradient(1, 1, arguments) is not None:
            try:
                return _native.run(TORCH, adjoint_index, arguments) + no_gradients
            except (_native.UnusualArgument, _native.NoImageError):
                pass
        return adjoint(*arguments) + no_gradients

    return forward, backward, plain_backward if run is None else None


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """As `itemgetter`, which gives no tuple for fewer than two."""
    return itemgetter(*places) if len(places) > 1 else lambda items: tuple(items[place] for place in places)
