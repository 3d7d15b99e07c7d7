"""Follows the functions over `Sites`, which the drop-ins for spconv and TorchSparse call."""

from __future__ import annotations

from typing import Any

import torch

from fatops._coordinates import CoordinateMap
from fatops.sparse._recording.graph import Graph, Line, Unrecordable, Value
from fatops.sparse._recording.traced import Tape, features_on, fixed, is_traced, plain
from fatops.sparse._sites import GridStep, Located, Route, SiteRows, Sites, needs_sorting_by_batch


class SiteCalls:
    """Each method that is named after a function takes that function, and then its arguments."""

    def __init__(self, graph: Graph, tape: Tape) -> None:
        self._graph, self._tape = graph, tape
        self._lines: dict[CoordinateMap, Line] = {}
        # The maps whose rows the model sorts, and a network leaves in order of first occurrence.
        self._unsorted: set[Line] = set()
        self.batch_last: bool | None = None

    def follows(self, function: Any) -> bool:
        return hasattr(self, f"_{function.__name__}")

    def follow(self, function: Any, arguments: Any, keywords: Any) -> Any:
        return getattr(self, f"_{function.__name__}")(function, *arguments, **keywords)

    def output_of(self, x: SiteRows) -> tuple[Value, torch.Tensor, dict[str, Any]]:
        """Its value, its features, and what else its entry in the result's layout needs."""
        features, sites, arguments = x._recorded()
        value = self._value_on(sites.map, features)
        return value, features, {"arguments": arguments, "sorted": value.rows in self._unsorted}

    def expect_in_order(self, value: Value) -> None:
        if value.kind != "dense" and value.rows in self._unsorted:
            raise Unrecordable("a result of bare features whose rows the model sorts; return the sparse tensor")

    def _line_of(self, cells: CoordinateMap) -> Line:
        if cells not in self._lines:
            raise Unrecordable("maps that were built before the recording; make the sparse tensor inside the model")
        return self._lines[cells]

    def _value_on(self, cells: CoordinateMap, features: Any) -> Value:
        return features_on(self._graph, self._line_of(cells), features)

    def _table(self, route: Route) -> Line:
        pairs = route.pairs
        shifts, rows, among = pairs._links.displacements, self._line_of(pairs.output), self._line_of(pairs.input)
        how = {"displacements": shifts.flat, "stride": shifts.stride or None, "reversed": pairs._output_side == 0}
        return self._graph.shared("neighbors", rows=rows, among=among, **how)

    def _sites_at(self, function: Any, coordinates: Any, batch_last: bool) -> Sites:
        sites = function(plain(coordinates), batch_last)
        if not is_traced(coordinates) or coordinates.held.read() is not self._graph.points:
            raise Unrecordable("new coordinates; give the model the ones that its sparse tensor takes")
        if sites.repeats is not None:
            raise Unrecordable(f"repeated coordinates, with {len(sites.map)} cells in {sites.rows} rows")
        if self.batch_last not in (None, batch_last):
            raise Unrecordable("reading the batch index from both the first and the last column")
        self.batch_last = batch_last
        self._lines[sites.map] = self._graph.shared("map", source=self._graph.points, distinct=True)
        return sites

    def _reached_sites(self, function: Any, sites: Sites, step: GridStep) -> Sites:
        reached, given = function(sites, step), {name: value or None for name, value in step._asdict().items()}
        flags = {"in_cells": bool(step.cell), "by_batch": needs_sorting_by_batch(sites, step)}
        self._lines[reached.map] = self._graph.shared("map", source=self._line_of(sites.map), **given, **flags)
        return reached

    def _sorted_sites(self, function: Any, sites: Sites, cell: tuple[int, ...], shifts: Any) -> Sites:
        if shifts is not None:
            raise Unrecordable(
                "a stride that is neither 1 nor the kernel's size, whose cells depend on the lowest input"
            )
        cells = sites.map._of(sites.map._arrays().coordinates, sites.map.tensor_stride, list(cell))
        self._lines[cells] = self._graph.shared("map", source=self._line_of(sites.map), cell=cell)
        self._unsorted.add(self._lines[cells])
        return Sites(cells, len(cells))

    def _convolve_sites(self, function: Any, features: Any, weight: Any, bias: Any, route: Route) -> Any:
        result = function(plain(features), fixed(weight), fixed(bias), route)
        value = self._value_on(route.pairs.input, features).convolve(fixed(weight), self._table(route), result.dtype)
        return self._tape.trace(result, value + fixed(bias))

    def _reduce_sites(self, function: Any, features: Any, route: Route, reduction: str) -> Any:
        value = self._value_on(route.pairs.input, features).reduce(self._table(route), "gather", reduction)
        return self._tape.trace(function(plain(features), route, reduction), value)

    def _dense_sites(self, function: Any, features: Any, located: Located, sizes: Any, channels_first: bool) -> Any:
        if not channels_first:
            raise Unrecordable("a dense result with its channels last")
        result = function(plain(features), Located(plain(located.coordinates), located.sites), sizes, True)
        axes = len(sizes) - 1
        value = self._value_on(located.sites.map, features)
        return self._tape.trace(result, value.dense(result, [0] * axes, [1] * axes))
