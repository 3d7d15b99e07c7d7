"""The lines of a network's graph, as docs/recorded_networks.md lists them."""

from __future__ import annotations

import functools
from typing import Any, Iterator, NamedTuple, Sequence

import torch

# Their results can leave the range of 16 bits, so they are kept in fp32, as under autocast.
_WIDENING = ("power", "square", "exp", "log", "divide_into")


class Unrecordable(Exception):
    """Says what a model did that no network can do."""


class Line:
    """A map, a table or a value. An attribute is another line, a tensor, text, a number or a list of those."""

    def __init__(self, kind: str, **attributes: Any) -> None:
        self.kind = kind
        self.attributes = attributes

    def inputs(self) -> Iterator[Line]:
        return _lines_in(list(self.attributes.values()))


def _lines_in(item: Any) -> Iterator[Line]:
    if isinstance(item, Line):
        yield item
    elif isinstance(item, (list, tuple)):
        for part in item:
            yield from _lines_in(part)


class Term(NamedTuple):
    """One instruction of a program. Its operand is a value, an fp64 tensor [1] or [C], or None."""

    function: str
    operand: Any = None
    table: Line | None = None


class Weight(NamedTuple):
    """A model's own tensor [.., C_out], with the fp64 factor of each output channel that has been folded into it."""

    tensor: torch.Tensor
    scale: torch.Tensor


def constant(number: Any) -> torch.Tensor:
    """A number or a tensor as a row of its own on the host."""
    if isinstance(number, torch.Tensor):
        return number.detach().to("cpu", torch.float64, copy=True).reshape(-1)
    return torch.tensor([float(number)], dtype=torch.float64)


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Value(Line):
    """Features [the rows of a map, channels]. Arithmetic on it adds a line for each step."""

    def __init__(
        self, graph: Graph, kind: str, on: Line, width: int, precision: torch.dtype, **attributes: Any
    ) -> None:
        super().__init__(kind, **attributes)
        self.graph, self.rows, self.channels, self.dtype = graph, on, width, precision
        graph.lines.append(self)

    def then(self, function: str, operand: Any = None) -> Value:
        channels, dtype = self.channels, self.dtype
        if isinstance(operand, Value):
            if self.on(operand.rows) is not self:
                return self.on(operand.rows).then(function, operand)
            operand = operand.on(self.rows)
            if operand.rows is not self.rows:
                raise Unrecordable("combining features that lie on different rows")
            channels, dtype = max(channels, operand.channels), torch.promote_types(dtype, operand.dtype)
        elif operand is not None:
            operand = constant(operand)
            channels = max(channels, len(operand))
        dtype = at_least_single(dtype) if function in _WIDENING else dtype
        return self.graph.pointwise(self.rows, channels, dtype, Term("load", self), Term(function, operand))

    def on(self, rows: Line) -> Value:
        """Moves from the input's points to `rows`, if that is a map of just those. Any other value stays as it is."""
        is_same = self.rows is self.graph.points and rows.attributes.get("distinct")
        return self.take(self.graph.shared("firsts", rows=rows)) if is_same else self

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.copy(dtype)

    def copy(self, dtype: torch.dtype) -> Value:
        return self.graph.pointwise(self.rows, self.channels, dtype, Term("load", self))

    def fold(self, how: str) -> Value:
        """The "sum" or "max" of each row's channels."""
        result = self.copy(at_least_single(self.dtype))
        result.attributes["fold"], result.channels = how, 1
        return result

    def take(self, table: Line) -> Value:
        """The row that each of a table's single links picks, or 0."""
        return self.graph.pointwise(table.attributes["rows"], self.channels, self.dtype, Term("load", self, table))

    def reduce(self, table: Line, direction: str, reduction: str, weight: torch.Tensor | None = None) -> Value:
        rows = table.attributes["rows" if direction == "gather" else "among"]
        how = {"links": table, "direction": direction, "reduction": reduction, "weight": weight}
        return Value(self.graph, "reduce", rows, self.channels, self.dtype, input=self, **how)

    def convolve(self, weight: torch.Tensor, table: Line | None, dtype: torch.dtype) -> Value:
        """`weight` is [K, C_in, C_out], or [C_in, C_out] with no table. `dtype` is the one that the model uses."""
        dtype, channels = self.graph.dtype or dtype, weight.shape[-1]
        rows = self.rows if table is None else table.attributes["rows"]
        stored = Weight(weight.detach(), torch.ones(channels, dtype=torch.float64))
        return Value(
            self.graph, "convolve", rows, channels, dtype, input=self.to(dtype), neighbors=table, weight=stored
        )

    def dense(self, like: torch.Tensor, origin: list[int], step: list[int]) -> Value:
        """`like` is the model's own array [B, C, X1 .. XD]."""
        value = self.to(self.graph.dtype or like.dtype)
        grid = {"sizes": [len(like), *like.shape[2:]], "origin": origin, "step": step, "shape": list(like.shape)}
        return Value(self.graph, "dense", value.rows, value.channels, value.dtype, input=value, **grid)

    def columns(self, first: int, count: int) -> Value:
        return Value(self.graph, "columns", self.rows, count, self.dtype, input=self, first=first, count=count)

    def __add__(self, other: Any) -> Value:
        return self if other is None else self.then("add", other)

    def __sub__(self, other: Any) -> Value:
        return self.then("subtract", other) if isinstance(other, Value) else self + -constant(other)

    def __mul__(self, other: Any) -> Value:
        return self if other is None else self.then("multiply", other)

    def __truediv__(self, other: Any) -> Value:
        return self.then("divide", other)


class Graph:
    """Lines in an order in which they can run. `dtype` is that of the products, or None for the model's own."""

    def __init__(self, features: torch.Tensor, coordinates: torch.Tensor, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self.lines: list[Line] = []
        self.points = Line("points")
        self._shared: dict[Any, Line] = {}
        given = {
            "dimension": coordinates.shape[1] - 1,
            "channels": features.shape[1],
            "coordinates": coordinates.dtype if coordinates.is_floating_point() else torch.int32,
        }
        # Only a program may read the input, whose dtype is the caller's choice.
        self.features = Value(self, "input", self.points, features.shape[1], features.dtype, **given).copy(
            features.dtype
        )

    def shared(self, kind: str, **attributes: Any) -> Line:
        """A map or a table, which is built once however many layers ask for it. Its attributes must be hashable."""
        key = (kind, *sorted((name, value) for name, value in attributes.items() if value))
        if key not in self._shared:
            self._shared[key] = Line(kind, **attributes)
            self.lines.append(self._shared[key])
        return self._shared[key]

    def pointwise(self, rows: Line, channels: int, dtype: torch.dtype, *program: Term) -> Value:
        return Value(self, "pointwise", rows, channels, dtype, rows=rows, channels=channels, program=list(program))

    def concatenate(self, parts: Sequence[Value]) -> Value:
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
        inputs = [part.to(dtype) for part in parts]
        return Value(self, "concatenate", parts[0].rows, sum(part.channels for part in parts), dtype, inputs=inputs)

    def needed_for(self, outputs: Sequence[Value]) -> list[Line]:
        needed: set[Line] = {self.lines[0], *outputs}
        for line in reversed(self.lines):
            if line in needed:
                needed.update(line.inputs())
        return [line for line in self.lines if line in needed]
