"""Follows the calls of `fatops.sparse`'s own functions, which the drop-ins make too.

Each runs on the real tensors first. So the manager, with whatever rules it has, decides on which map a result lies, and
the graph only has to say how that map was made.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from fatops._coordinates import CoordinateMap
from fatops.sparse._dense import as_corner
from fatops.sparse._recording.graph import Graph, Line, Unrecordable, Value, at_least_single
from fatops.sparse._recording.traced import Tape, features_of, features_on, fixed, is_traced, plain
from fatops.sparse._tensor import Rows, SparseTensor, TensorField
from fatops.sparse._window import Window


def _points_of(x: Rows) -> torch.Tensor:
    return x.manager._points(x.key)


class SparseCalls:
    def __init__(self, graph: Graph, tape: Tape, coordinates: torch.Tensor) -> None:
        self._graph, self._tape, self._coordinates = graph, tape, coordinates
        # By the identity of a manager's coordinates, which are kept so that it stays theirs.
        self._known: dict[int, tuple[torch.Tensor, Line]] = {}
        # The rows from which a map was made, duplicates included, where a slice can land on them.
        self._sources: dict[int, Line | None] = {}
        self._voxels: Line | None = None

    def follow(self, function: Any, arguments: Any, keywords: Any) -> Any:
        bound = inspect.signature(function).bind(*arguments, **keywords)
        bound.apply_defaults()
        given = list(bound.arguments.values())
        if function.__name__ == "__init__":
            result = given[0]
            function(result, *plain(given[1:]))
            value = (self._new_field if isinstance(result, TensorField) else self._new_tensor)(*given)
            result.features = self._tape.trace(result.features, value)
            return None
        result = function(
            *(item.on(plain(item.features), item.key) if isinstance(item, Rows) else plain(item) for item in given)
        )
        value = getattr(self, f"_{function.__name__}")(result, *given)
        if isinstance(result, torch.Tensor):
            return self._tape.trace(result, value)
        return result.on(self._tape.trace(result.features, value), result.key)

    def value_of(self, x: Rows) -> Value:
        return features_on(self._graph, self._rows_of(x), x.features)

    # Maps.

    def _rows_of(self, x: Rows) -> Line:
        if id(_points_of(x)) not in self._known:
            raise Unrecordable(
                "a sparse tensor whose rows do not come from the model's coordinates by strides or kernels"
            )
        return self._known[id(_points_of(x))][1]

    def _note(self, x: Rows, rows: Line) -> Line:
        self._known[id(_points_of(x))] = (_points_of(x), rows)
        return rows

    def _given_rows(self, features: Any, coordinates: Any) -> Line:
        """The model's own coordinates, or a copy of those on which the features lie."""
        if is_traced(coordinates) and coordinates.held.read() is self._graph.points:
            return self._graph.points
        rows = features_of(features).rows
        for points, line in self._known.values():
            if line is rows and not is_traced(coordinates) and torch.equal(points.double(), coordinates.double()):
                return rows
        raise Unrecordable("new coordinates; give the model the ones that its sparse tensor takes")

    def _cells_holding(self, source: Line, **attributes: Any) -> Line:
        rows = self._graph.shared("map", source=source, **attributes)
        if source is self._graph.points and self._voxels is None:
            self._voxels = rows
        return rows

    def _landing(self, x: Rows, result: Rows, window: Window, transposed: bool = False, expand: bool = False) -> Line:
        """The map of a layer's output: one that is known, or else the one that such a layer makes."""
        if id(_points_of(result)) in self._known:
            return self._rows_of(result)
        stride = result.key.tensor_stride
        cell = None if transposed else stride
        shifts = window.displacements(stride if transposed else x.key.tensor_stride) if expand or transposed else None
        expected = CoordinateMap._of(_points_of(x), stride, cell and list(cell), shifts and shifts.rows)
        if not torch.equal(expected.coordinates, _points_of(result)):
            raise Unrecordable("a layer whose output lies on given coordinates")
        made = self._graph.shared("map", source=self._rows_of(x), cell=cell, displacements=shifts and shifts.flat)
        return self._note(result, made)

    def _batch_items(self, x: Rows) -> Line:
        """From the rows of `x` to the map of global pooling."""
        origins = x.on(x.features, x.manager.origins())
        if _points_of(origins)[:, 0].tolist() != self._coordinates[:, 0].double().round().unique().tolist():
            raise Unrecordable("global pooling in a manager that holds other clouds, or fractions as batch indices")
        zeros, source = origins.key.tensor_stride, self._voxels or self._graph.points
        is_floating = source is self._graph.points and self._coordinates.is_floating_point()
        items = self._graph.shared("map", source=source, cell=zeros, by_batch=True, nearest_batch=is_floating)
        return self._graph.shared("cells", rows=self._rows_of(x), among=self._note(origins, items), cell=zeros)

    def _cells(self, x: Rows, cells: Rows) -> Line:
        return self._graph.shared(
            "cells", rows=self._rows_of(x), among=self._rows_of(cells), cell=cells.key.tensor_stride
        )

    def _neighbors(self, x: Rows, result: Rows, window: Window, transposed: bool = False, expand: bool = False) -> Line:
        rows = self._landing(x, result, window, transposed, expand)
        shifts = window.displacements((result if transposed else x).key.tensor_stride).flat
        return self._graph.shared(
            "neighbors", rows=rows, among=self._rows_of(x), displacements=shifts, reversed=transposed
        )

    # The functions. Each takes the real result, and then the function's arguments.

    def _new_tensor(
        self, result: Rows, features: Any, coordinates: Any, stride: Any, manager: Any, reduction: str
    ) -> Value:
        source = self._given_rows(features, coordinates)
        value = features_on(self._graph, source, features)
        if source is not self._graph.points:
            self._note(result, source)
            return value
        rows = self._note(result, self._cells_holding(source))
        self._sources[id(_points_of(result))] = None if self._coordinates.is_floating_point() else source
        if reduction == "first":
            return value.take(self._graph.shared("firsts", rows=rows))
        return value.reduce(
            self._graph.shared("cells", rows=source, among=rows, cell=(1,) * result.dimension), "scatter", reduction
        )

    def _new_field(self, result: Rows, features: Any, points: Any, manager: Any) -> Value:
        return features_on(self._graph, self._note(result, self._given_rows(features, points)), features)

    def _voxelize(self, result: Rows, field: Rows, tensor_stride: Any, reduction: str, onto: Any) -> Value:
        value, stride = self.value_of(field), result.key.tensor_stride
        if onto is None:
            is_floating = value.rows is self._graph.points and self._coordinates.is_floating_point()
            cell = stride if max(stride) > 1 else None
            self._note(result, self._cells_holding(value.rows, cell=cell, nearest_batch=is_floating))
            self._sources[id(_points_of(result))] = None if is_floating or cell else value.rows
        if reduction != "first":
            return value.reduce(self._cells(field, result), "scatter", reduction)
        if onto is not None:
            raise Unrecordable("taking the first point of each of given cells")
        return value.take(self._graph.shared("firsts", rows=self._rows_of(result)))

    def _slice(self, result: Rows, x: Rows, field: Rows) -> Value:
        if isinstance(field, SparseTensor):
            source = self._sources.get(id(_points_of(field)), self._rows_of(field))
            if source is None:
                raise Unrecordable("a slice by a sparse tensor whose coordinates were rounded; slice by a TensorField")
            self._note(result, source)
        return self.value_of(x).take(self._cells(result, x))

    def _convolve(
        self, result: Rows, x: Rows, weight: Any, bias: Any, window: Window, transposed: bool, expand: bool, onto: Any
    ) -> Value:
        weight = fixed(weight)
        table = None if weight.ndim == 2 else self._neighbors(x, result, window, transposed, expand)
        return self.value_of(x).convolve(weight, table, result.dtype) + fixed(bias)

    def _convolve_channelwise(self, result: Rows, x: Rows, weight: Any, bias: Any, window: Window) -> Value:
        value = self.value_of(x).to(self._graph.dtype or result.dtype)
        return value.reduce(self._neighbors(x, result, window), "gather", "sum", fixed(weight)) + fixed(bias)

    def _pool(self, result: Rows, x: Rows, window: Window, reduction: str, onto: Any) -> Value:
        if not window.tiles:
            return self.value_of(x).reduce(self._neighbors(x, result, window), "gather", reduction)
        self._landing(x, result, window)
        return self.value_of(x).reduce(self._cells(x, result), "scatter", reduction)

    def _unpool(self, result: Rows, x: Rows, window: Window, expand: bool, onto: Any) -> Value:
        if not window.tiles:
            return self.value_of(x).reduce(self._neighbors(x, result, window, True, expand), "gather", "sum")
        self._landing(x, result, window, True, expand)
        return self.value_of(x).take(self._cells(result, x))

    def _global_pool(self, result: Rows, x: Rows, reduction: str) -> Value:
        return self.value_of(x).reduce(self._batch_items(x), "scatter", reduction)

    def _broadcast(self, result: Rows, pooled: Rows, x: Rows) -> Value:
        items = self._batch_items(x)
        if self._rows_of(pooled) is not items.attributes["among"]:
            raise Unrecordable("broadcasting a tensor that does not come from global pooling")
        return self.value_of(pooled).take(items)

    def _instance_norm(self, result: Rows, x: Rows, weight: Any, bias: Any, eps: float) -> Value:
        items, value = self._batch_items(x), self.value_of(x)
        wide = value.to(at_least_single(value.dtype))
        centred = wide - wide.reduce(items, "scatter", "mean").take(items)
        variance = centred.then("square").reduce(items, "scatter", "mean")
        scale = (variance + eps).then("sqrt").then("divide_into", 1) * fixed(weight)
        return (centred * scale.take(items) + fixed(bias)).to(value.dtype)

    def _to_dense(self, result: torch.Tensor, x: Rows, shape: Any, origin: Any, contract: bool) -> Value:
        if shape is None:
            raise Unrecordable("to_dense without a shape, which would depend on the cloud")
        steps = [max(step, 1) if contract else 1 for step in x.key.tensor_stride]
        return self.value_of(x).dense(result, as_corner("the origin", origin, x.dimension), steps)
