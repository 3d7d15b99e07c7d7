"""The cache of a batch's coordinate maps and of what is derived from them. It has no rule for choosing a map's name."""

from __future__ import annotations

import weakref
from typing import Any, Callable, NamedTuple, Tuple

import torch

from fatops._arguments import as_int
from fatops._cached.with_torch import CachedTensors, builds, unwrapped
from fatops._coordinates import CoordinateMap, KernelMap
from fatops._offsets import MAX_DIMENSION
from fatops.sparse._checks import as_numbers, expect_tensor
from fatops.sparse._links import RowLinks
from fatops.sparse._window import Window

Stride = Tuple[int, ...]

_used_both_ways: set[str] = set()
"""The patterns by which a U-Net has gone down and up. Building their two tables together takes half the time."""


class Family:
    """The maps of one name, or one field. It lives as long as a key that the cache has handed out for it.

    Nothing in it may lead to such a key or to the cache: a cycle would keep GPU memory until Python collects it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.maps: dict[Stride, CoordinateMap] = {}
        self.inserted: set[Stride] = set()
        """The maps that were made from a user's rows, and not from another map."""
        self.field: tuple[Stride, CachedTensors] | None = None
        self.relatives: dict[Stride, Family] = {}
        """For the naming rules: other families that this one keeps alive."""
        self.derived: dict[Any, Any] = {}
        self.shared: weakref.WeakKeyDictionary[Family, dict[Any, Any]] = weakref.WeakKeyDictionary()
        """What is derived from this family and another, and goes when either does."""

    def __getstate__(self) -> dict[str, Any]:
        field = self.field and (self.field[0], self.field[1].get()[0].detach())
        kept = {name: getattr(self, name) for name in ("name", "maps", "inserted", "relatives")}
        return {**kept, "field": field}

    def __setstate__(self, state: dict[str, Any]) -> None:
        field = state["field"] and (state["field"][0], CachedTensors(state["field"][1:]))
        vars(self).update({**vars(Family("")), **state, "field": field})

    def key(self, stride: Stride) -> MapKey:
        key = MapKey(stride, self.name)
        key._family = self
        return key

    def derived_with(self, other: Family) -> dict[Any, Any]:
        return self.derived if other is self else self.shared.setdefault(other, {})


class _KeyFields(NamedTuple):
    tensor_stride: Stride
    name: str = ""


class MapKey(_KeyFields):
    """The name of a set of rows in a manager. A key that the manager has handed out keeps those rows alive."""

    _family: Family


class MapCache:
    """Holds coordinate maps by key, and builds each kernel map once for all layers, directions and transposes."""

    def __init__(self, dimension: int = 3) -> None:
        self.dimension = as_int("dimension", dimension, 1, MAX_DIMENSION)
        self.device: torch.device | None = None
        self._families: dict[str, weakref.ref[Family]] = {}
        self._named: dict[str, Family] = {}
        self._names_made = 0

    def __contains__(self, key: object) -> bool:
        return any(key == known for known, _ in self._all_maps())

    def __getitem__(self, key: MapKey) -> CoordinateMap:
        rows = self._family(key).maps.get(key[0])
        if rows is None:
            raise self._unknown(key)
        return rows

    def __repr__(self) -> str:
        maps = [f"{list(key.tensor_stride)} {key.name!r}: {len(rows)} rows" for key, rows in self._all_maps()]
        return f"{type(self).__name__}(dimension={self.dimension}, maps: {'; '.join(maps) or 'none'})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_families": self._live_families()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _families={family.name: weakref.ref(family) for family in state["_families"]})
        for family in state["_families"]:
            for stride in family.maps or [family.field and family.field[0]]:
                # torch.load may have moved the tensors.
                self.device = self._points(family.key(stride)).device if stride else self.device

    def points(self, key: MapKey) -> torch.Tensor:
        """A copy of the coordinates of a map, or of the points of a field."""
        return self._points(key).clone()

    def pairs(
        self, input: MapKey, output: MapKey, window: Window, transposed: bool = False, backward: bool = False
    ) -> KernelMap:
        """The kernel map of a layer. One that goes the other way shares its arrays. `backward` is `KernelMap`'s."""
        self.expect_dimension(window)
        fine, coarse = (output, input) if transposed else (input, output)
        derived, entry = self._slot("pairs", fine, coarse, window.pattern)
        found = derived.get(entry)
        if found is None:
            rows = self[fine]
            shifts = window.displacements(rows.tensor_stride)
            built = KernelMap._of(rows, self[coarse], shifts, transposed, backward, window.pattern in _used_both_ways)
            derived[entry] = built.transpose() if transposed else built
            return built
        if transposed and window.tiles and window.pattern not in _used_both_ways:
            _used_both_ways.add(window.pattern)
        return found.transpose() if transposed else found

    def window_links(self, fine: MapKey, coarse: MapKey, window: Window) -> RowLinks:
        """From each row of `coarse` to the rows of `fine` in its window."""
        return self._links(
            self._slot("window", fine, coarse, window.pattern),
            lambda: RowLinks(self.pairs(fine, coarse, window)._neighbors(), len(self[fine])),
        )

    def cell_links(self, key: MapKey, cells: MapKey, exact: bool = False) -> RowLinks:
        """From each row of a map or field to the row of `cells` that holds it, or that equals it if `exact`."""

        def build() -> RowLinks:
            rows, points = self[cells], unwrapped(self._points(key)).detach()
            if self._family(key).field and not exact and not any(cells.tensor_stride):
                # A point belongs to its batch item even if its position is NaN or beyond int32.
                points = torch.nn.functional.pad(points[:, :1], [0, self.dimension])
            return RowLinks(rows.locate(points, exact), len(rows))

        return self._links(self._slot("cells", key, cells, exact), build)

    def corner_links(self, points: torch.Tensor, key: MapKey, dtype: torch.dtype) -> RowLinks:
        """From each point to the corners of its cell, with weights that are precise enough for features of `dtype`."""
        points = self._checked_points("points", points)
        corners, weights = self[key].corners(points, torch.promote_types(dtype, torch.float32))
        return RowLinks(corners, len(self[key]), weights)

    def expect_dimension(self, window: Window) -> None:
        if window.dimension != self.dimension:
            hint = ": they have no batch column" if window.dimension == self.dimension + 1 else ""
            raise ValueError(
                f"a layer of dimension {window.dimension} needs coordinates with {window.dimension + 1} columns, "
                f"the batch index and then the position, got {self.dimension + 1} columns{hint}"
            )

    def _family(self, key: MapKey) -> Family:
        try:
            family = self._families[key[1]]()
        except (KeyError, IndexError, TypeError):
            family = None
        if family is None:
            raise self._unknown(key)
        return family

    def _held(self, key: MapKey) -> MapKey:
        """A key that keeps its rows alive, for one that may have been written by hand."""
        return self._family(key).key(key[0])

    def _points(self, key: MapKey) -> torch.Tensor:
        field = self._family(key).field
        return field[1].get()[0] if field and field[0] == key[0] else self[key]._arrays().coordinates

    def _named_family(self, name: str) -> Family:
        """Anyone can ask for it by that name at any time, so it lives as long as the cache."""
        if name not in self._named:
            known = self._families.get(name)
            self._named[name] = (known and known()) or self._register(name)
        return self._named[name]

    def _new_family(self, stem: str) -> Family:
        name = ""
        while not name or name in self._families:
            name = f"{stem}-{self._names_made}"
            self._names_made += 1
        return self._register(name)

    def _register(self, name: str) -> Family:
        family = Family(name)
        for dead in [known for known, reference in list(self._families.items()) if reference() is None]:
            self._families.pop(dead, None)
        self._families[name] = weakref.ref(family)
        return family

    def _live_families(self) -> list[Family]:
        return [family for family in (reference() for reference in list(self._families.values())) if family]

    def _all_maps(self) -> list[tuple[MapKey, CoordinateMap]]:
        return [(family.key(stride), rows) for family in self._live_families() for stride, rows in family.maps.items()]

    def _unknown(self, key: object) -> ValueError:
        return ValueError(f"key must name a map of this manager, one of {[k for k, _ in self._all_maps()]}, got {key}")

    def _slot(self, kind: str, first: MapKey, second: MapKey, detail: Any = None) -> tuple[dict[Any, Any], Any]:
        """Where something that is derived from two maps is kept: a dictionary, and the entry in it."""
        return self._family(first).derived_with(self._family(second)), (kind, first[0], second[0], detail)

    def _links(self, slot: tuple[dict[Any, Any], Any], build: Callable[[], RowLinks]) -> RowLinks:
        return slot[0].get(slot[1]) or _keep_links(slot, build)

    def _checked_points(self, name: str, points: torch.Tensor) -> torch.Tensor:
        expect_tensor(name, points)
        if points.ndim != 2 or points.shape[1] != 1 + self.dimension:
            shape = f"[n, {1 + self.dimension}], the batch index and then the position"
            raise ValueError(f"{name} must have shape {shape}, got {list(points.shape)}")
        if self.device is None:
            self.device = points.device
        if points.device != self.device:
            raise ValueError(
                f"{name} must be on {self.device}, like the manager's other coordinates, got {points.device}"
            )
        return as_numbers(name, points)


@builds
def _keep_links(slot: tuple[dict[Any, Any], Any], build: Callable[[], RowLinks]) -> RowLinks:
    links = build()
    if not CachedTensors.is_capturing(links._targets):
        slot[0][slot[1]] = links._own()
    return links
