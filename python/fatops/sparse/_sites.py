"""Maps for sparse tensors that have no manager, and whose coordinates belong to the caller.

spconv's and TorchSparse's are like that: their rows keep the caller's order, may share a cell, and may be edited in
place between layers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fatops import _native
from fatops._backends.pytorch import TORCH
from fatops._cached.with_torch import CachedTensors
from fatops._coordinates import CoordinateMap, KernelMap, MapArrays, expect_not_capturing
from fatops._offsets import Displacements
from fatops.sparse._links import RowLinks
from fatops.sparse._recordable import recordable


class Sites:
    """The cells of some rows, hashed. Unless a cell is repeated, `map` has those rows in their order.

    Attributes:
        repeats: From each row to its cell in `map`, or None if no two rows share one.
        bounds: A batch size and a grid's shape within which every row is known to lie, with batch indices ascending.
    """

    def __init__(self, cells: CoordinateMap, rows: int, bounds: tuple[int, ...] | None = None) -> None:
        self.map, self.rows, self.bounds = cells, rows, bounds
        self.repeats = None if rows == len(cells) else RowLinks.of_index(cells._arrays().inverse, len(cells))._own()
        self._routes: dict[tuple[int, ...], Route] = {}

    def first_rows(self) -> RowLinks | None:
        """As `repeats`, but only the first row of each cell has a link."""
        if self.repeats is None:
            return None
        _, _, first, inverse = self.map._arrays()
        is_later = first[inverse] != torch.arange(self.rows, device=inverse.device)
        return RowLinks.of_index(inverse.masked_fill(is_later, -1), len(self.map))._own()

    def route_onto_itself(self, shifts: Displacements, trains: bool) -> Route:
        """For a kernel with a centre, at which a row reads itself. Elsewhere it reads a cell's first row."""
        route = self._routes.get(shifts.flat)
        if route is None:
            centre, around = None, shifts
            if self.repeats is not None:
                ones = [1] * self.map.dimension
                centre = shifts.rows.index([0] * self.map.dimension)
                around = Displacements(shifts.rows[:centre] + shifts.rows[centre + 1 :], ones, ones)
            pairs = KernelMap._of(self.map, self.map, around, False, trains)
            route = self._routes[shifts.flat] = Route(
                pairs, self.rows, self.rows, self.first_rows(), self.repeats, centre
            )
        return route

    def route_to(
        self, output: Sites, shifts: Displacements, trains: bool, reads: RowLinks | None, transposed: bool = False
    ) -> Route:
        """Onto distinct cells. If `transposed`, they are the finer ones."""
        fine, coarse = (output, self) if transposed else (self, output)
        return Route(KernelMap._of(fine.map, coarse.map, shifts, transposed, trains), self.rows, output.rows, reads)


class Route(NamedTuple):
    """A kernel map between cells, and what joins it to rows that share cells.

    Attributes:
        reads: The input rows that add up to each cell.
        writes: The cell that each output row copies.
        centre: The number of an offset that `pairs` lacks, under which each row reads itself.
    """

    pairs: KernelMap
    input_rows: int
    output_rows: int
    reads: RowLinks | None = None
    writes: RowLinks | None = None
    centre: int | None = None

    @property
    def volume(self) -> int:
        return self.pairs.volume + (self.centre is not None)

    def backwards(self) -> Route:
        return Route(self.pairs.transpose(), self.output_rows, self.input_rows, self.writes, self.reads, self.centre)


class Located:
    """A tensor of coordinates that the caller may edit, with the sites that it had when it was last looked at."""

    def __init__(self, coordinates: Tensor, sites: Sites) -> None:
        self.coordinates, self.sites = coordinates, sites
        self._version = None if coordinates.is_inference() else coordinates._version

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_version": None}  # A copy counts its edits anew.

    @staticmethod
    def new(sites: Sites, batch_last: bool = False) -> Located:
        """For the output of a layer."""
        own = sites.map._arrays().coordinates
        return Located(own.roll(-1, 1) if batch_last else own.clone(), sites)

    @staticmethod
    def now(known: Located | None, coordinates: Tensor, batch_last: bool = False) -> Located:
        """`known` if it still holds for `coordinates`."""
        if known is not None:
            if (
                known.coordinates is coordinates
                and known._version is not None
                and known._version == coordinates._version
            ):
                return known
            sites = known.sites
            own = sites.map._arrays().coordinates
            # Nothing counts the edits of an inference tensor, and comparing is quicker than building the maps again.
            may_match = known.coordinates is coordinates and sites.repeats is None and own.dtype == coordinates.dtype
            if may_match and own.equal(coordinates.roll(1, 1) if batch_last else coordinates):
                return Located(coordinates, sites)
        return Located(coordinates, sites_at(coordinates, batch_last))


class SiteRows:
    """A drop-in's sparse tensor on sites, as `fatops.sparse.record` takes it apart and a network makes it again."""

    def _recorded(self) -> tuple[Tensor, Sites, dict[str, Any]]:
        """The features, their sites, and the constructor's other arguments as integers or lists of them."""
        raise NotImplementedError


@recordable
def sites_at(coordinates: Tensor, batch_last: bool) -> Sites:
    """Waits for the GPU once."""
    return Sites(CoordinateMap(coordinates.roll(1, 1) if batch_last else coordinates), len(coordinates))


class GridStep(NamedTuple):
    """From one level of a grid to another, where each counts its own cells from 0. See `CoordinateSource` in C++."""

    multiplier: tuple[int, ...]
    displacements: tuple[int, ...]
    cell: tuple[int, ...]
    bounds: tuple[int, ...]


def needs_sorting_by_batch(sites: Sites, step: GridStep) -> bool:
    return sites.bounds is None and step.bounds[0] > 1


@recordable
def reached_sites(sites: Sites, step: GridStep) -> Sites:
    """The cells within the bounds to which the step leads, ascending by batch index. Waits for the GPU once."""
    source = sites.map._arrays().coordinates
    expect_not_capturing(source)
    rows, table = TORCH.run_function(_native.build_grid_map, source, *step, needs_sorting_by_batch(sites, step))
    if step.displacements:
        rows = rows.clone()  # They lie in an array with room for every displaced point.
    return Sites(
        CoordinateMap._of_unique(MapArrays(rows, table, None, None), sites.map.tensor_stride), len(rows), step.bounds
    )


@recordable
def sorted_sites(sites: Sites, cell: tuple[int, ...], shifts: Displacements | None) -> Sites:
    """A coarser level in the finest one's units, ascending by coordinate. Waits for the GPU once.

    Without `shifts`, each row is rounded down to a multiple of `cell`. With them, the points are those displaced rows
    that are multiples of `cell` and on no axis below all the rows.
    """
    points, keep = sites.map._arrays().coordinates.long(), None
    steps = points.new_tensor([1, *cell])
    if shifts is None:
        points = points - points.remainder(steps)
    elif len(points):
        lowest = points.amin(0)
        points = (points[:, None] + points.new_tensor([[0, *row] for row in shifts.rows])).flatten(0, 1)
        keep = ((points.remainder(steps) == 0) & (points >= lowest) & (points < 2**31)).all(1)
    order = ascending_order(points)
    cells = CoordinateMap._of(points[order], sites.map.tensor_stride, keep=None if keep is None else keep[order])
    return Sites(cells, len(cells))


def ascending_order(coordinates: Tensor) -> Tensor:
    """The stable order of rows within int32, by their first column, then by their second, and so on."""
    order = torch.arange(len(coordinates), device=coordinates.device)
    for columns in reversed(coordinates.long().split(2, 1)):
        keys = columns[:, 0] * 2**32 + (columns[:, -1] + 2**31)
        order = order[keys[order].sort(stable=True)[1]]
    return order


planned = CachedTensors.build
"""Calls a function that builds sites or routes, outside inference mode and any compiled graph."""
