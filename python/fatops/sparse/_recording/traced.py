"""The tensors that a model sees while it is recorded. They hold real numbers, and report every call that takes them."""

from __future__ import annotations

from typing import Any, Callable

import torch

from fatops.sparse._recording.graph import Graph, Line, Term, Unrecordable, Value, constant


class Storage:
    """What some memory holds now. Tensors that share memory share this, so all of them see a change in place."""

    def __init__(self, line: Line) -> None:
        self._line = line

    def read(self) -> Line:
        return self._line

    def write(self, line: Line) -> None:
        self._line = line


class Columns(Storage):
    """Some channels of another tensor."""

    def __init__(self, whole: Storage, first: int, count: int) -> None:
        self._whole, self._range = whole, (first, count)

    def read(self) -> Line:
        whole = self._whole.read()
        assert isinstance(whole, Value)
        return whole.columns(*self._range)

    def write(self, line: Line) -> None:
        raise Unrecordable("writing in place to some of a tensor's channels")


class Tape:
    """One run of a model. A tensor that the model keeps beyond it is an ordinary one from then on."""

    def __init__(self, on_call: Callable[..., Any]) -> None:
        self.on_call = on_call
        self.is_running = True

    def trace(self, plain: torch.Tensor, held: Line | Storage) -> Traced:
        result: Any = plain.as_subclass(Traced)
        result.plain, result.tape = plain, self
        result.held = held if isinstance(held, Storage) else Storage(held)
        return result


class Traced(torch.Tensor):
    plain: torch.Tensor
    tape: Tape
    held: Storage

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        running = [item for item in traced_in([arguments, keywords]) if item.tape.is_running]
        if not running:
            return function(*plain(arguments), **plain(keywords))
        return running[0].tape.on_call(function, arguments, keywords)


def is_traced(item: Any) -> bool:
    return isinstance(item, Traced) and item.tape.is_running


def traced_in(item: Any) -> list[Traced]:
    if isinstance(item, (list, tuple, dict)):
        return [found for part in (item.values() if isinstance(item, dict) else item) for found in traced_in(part)]
    return [item] if isinstance(item, Traced) else []


def plain(item: Any) -> Any:
    """`item` with the real tensor in the place of each traced one."""
    if type(item) in (list, tuple):
        return type(item)(map(plain, item))
    if type(item) is dict:
        return {key: plain(part) for key, part in item.items()}
    return item.plain if isinstance(item, Traced) else item


def features_of(tensor: Any) -> Value:
    """The value with rows that a traced tensor holds."""
    if not is_traced(tensor):
        raise Unrecordable("a tensor that does not come from the model's features, in their place")
    line = tensor.held.read()
    if not isinstance(line, Value):
        raise Unrecordable("arithmetic on the coordinates; give the model the ones that its sparse tensor takes")
    if line.kind == "dense":
        raise Unrecordable("any step but a reshape after to_dense; record the sparse part of the model alone")
    return line


def features_on(graph: Graph, rows: Line, tensor: Any) -> Value:
    """The same for a tensor that must lie on `rows`. One whose rows are all alike need not come from the input."""
    if not is_traced(tensor) and tensor.ndim == 2 and len(tensor) > 1 and bool((tensor == tensor[0]).all()):
        return graph.pointwise(rows, tensor.shape[1], tensor.dtype, Term("load", constant(tensor[0])))
    value = features_of(tensor).on(rows)
    if value.rows is not rows:
        raise Unrecordable("putting features on other rows than those on which they were computed")
    return value


def fixed(item: Any) -> Any:
    """A weight or a number."""
    if is_traced(item):
        raise Unrecordable("a weight that is computed from the input")
    return plain(item)
