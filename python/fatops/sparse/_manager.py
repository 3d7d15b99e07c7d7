"""The operations that add maps to a batch's cache."""

from __future__ import annotations

from typing import Any, ClassVar, Sequence, Tuple

import torch

from fatops._arguments import as_int, as_ints
from fatops._cached.with_torch import CachedTensors, builds, refuse_tracers, unwrapped
from fatops._coordinates import MAX_CORNER_AXES, CoordinateMap, KernelMap, scaled_stride
from fatops.sparse._cache import Family, MapCache, MapKey, Stride
from fatops.sparse._checks import expect_tensor
from fatops.sparse._links import RowLinks
from fatops.sparse._naming import Naming, OwnCells
from fatops.sparse._window import Window

__all__ = ["CoordinateManager", "MapKey", "expect_name"]

Route = Tuple[MapKey, KernelMap, int, int]
"""A layer's output key and kernel map, and the rows of its input and its output."""

# Each one takes an empty tensor in a list of the batch's items.
_MAX_ABSENT_ITEMS = 2**20
# Beyond this many, inserted coordinates are reduced to their batch indices, so that they can be freed.
_MAX_UNLISTED = 4


def expect_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a map's name must be a string, got {name!r}")
    return name


class CoordinateManager(MapCache):
    """Holds coordinate maps by key, and builds each kernel map once for all layers, directions and transposes.

    Striding keeps a map's name, and a transposed layer goes back to the finer map from which its input came, which is
    how a U-Net finds its way back. The maps named "" or by the user live as long as the manager, and the others as
    long as a tensor or key of their name.
    """

    _naming: ClassVar[Naming] = OwnCells()

    def __init__(self, dimension: int = 3) -> None:
        super().__init__(dimension)
        self._origin: MapKey | None = None
        self._unlisted: list[CachedTensors] = []
        """Rows that start with a batch index which the map of origins may lack."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unlisted": [rows.get()[0][:, :1].detach() for rows in self._unlisted]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _with_families(state) if "_maps" in state else state
        super().__setstate__({**state, "_unlisted": [CachedTensors((rows,)) for rows in state["_unlisted"]]})

    def insert(self, coordinates: torch.Tensor, tensor_stride: Any = 1, name: str = "") -> MapKey:
        """Adds the map of `coordinates` [n, 1 + D]. Floating-point ones are rounded down to integers."""
        return self._insert(coordinates, tensor_stride, expect_name(name), None)

    def source_rows(self, key: MapKey) -> tuple[torch.Tensor, torch.Tensor]:
        """`unique_index` and `inverse` of a map that was inserted or voxelised. Any other map stands for itself."""
        rows = self[key]
        if key[0] in self._family(key).inserted:
            return rows.unique_index, rows.inverse
        own = torch.arange(len(rows), device=self.device)
        return own, own.clone()

    def source_field(self, key: MapKey) -> MapKey:
        """The field of the rows from which a map was made, duplicates included."""
        derived, entry = self._slot("source", key, key)
        return derived.get(entry) or self._list_source_rows(key)

    def voxelized(self, key: MapKey, tensor_stride: Any = 1, name: str = "") -> MapKey:
        """Adds the map of the cells that hold a field's points."""
        return self._voxelize(key, tensor_stride, expect_name(name))

    def splatted(self, key: MapKey) -> MapKey:
        """Adds the map of the integer corners around a field's points."""
        ones = [1] * as_int("the dimension for interpolation", self.dimension, 1, MAX_CORNER_AXES)
        corners = Window(self.dimension, 2).offsets
        return self._add(CoordinateMap._of(self._points(key).detach(), ones, None, corners, [1.0] * self.dimension))

    def strided(self, key: MapKey, stride: Any, name: str = "") -> MapKey:
        """The cells of a grid `stride` times as coarse. `name` defaults to the input's."""
        return self._coarsened(key, scaled_stride(self[key].tensor_stride, stride, transposed=False), expect_name(name))

    def pruned(self, key: MapKey, keep: torch.Tensor) -> MapKey:
        """Adds the map of the rows where `keep` (bool [rows]) is true, in their order."""
        expect_tensor("the mask", keep)
        if keep.dtype not in (torch.bool, torch.uint8):
            raise TypeError(f"the mask must be a tensor of bool, got {keep.dtype}")
        return self._prune(key, keep)

    def union(self, keys: Sequence[MapKey]) -> MapKey:
        """Adds the map of all the maps' rows, the first one's first, with the finest of their strides on each axis."""
        stride = [min(steps) for steps in zip(*(key.tensor_stride for key in keys))]
        rows = CoordinateMap._of(torch.cat([self[key]._arrays().coordinates for key in keys]), stride)
        return self._add_apart(rows, "union", self._family(keys[0]))

    def origins(self) -> MapKey:
        """The map with tensor stride 0 and a row (b, 0 .. 0) for each batch index in this manager, ascending."""
        if self._unlisted:
            self._list_origins()
        if self._origin is None:
            raise ValueError("the manager must hold coordinates before it can list their batch indices, got none")
        return self._origin

    def output_key(self, key: MapKey, window: Window, transposed: bool = False, expand: bool = False) -> MapKey:
        """Where a layer's output lies. With `expand`, that is a new map of every cell that the window reaches."""
        self.expect_dimension(window)
        stride = window.output_stride(key.tensor_stride, transposed)
        if not expand and not transposed:
            return self._coarsened(key, stride, "")
        source = self._family(key)
        home = self._naming.home(self._named_family(""), source, stride)
        if not expand and home is not None and stride in home.maps:
            return home.key(stride)
        rows = self[key].generated(stride=window.stride, transposed=transposed, **window.map_arguments())
        return self._add(rows, "", source)

    def item_links(self, key: MapKey, items: MapKey) -> RowLinks:
        """From each row of a map or field to the row that `items` has for its batch index."""
        origins = self.origins()
        if items == origins:
            return self.cell_links(key, origins)

        def build() -> RowLinks:
            batches = self._points(items)[:, :1]
            rows = CoordinateMap._of(torch.nn.functional.pad(batches, [0, self.dimension]), origins.tensor_stride)
            if len(rows) < len(batches):
                got = f"{len(batches)} rows for {len(rows)} items"
                raise ValueError(f"the global tensor must have one row for each batch item, got {got}")
            targets = rows.locate(self._points(origins))[self.cell_links(key, origins)._current_targets()[:, 0].long()]
            if bool((targets < 0).any()):
                got = f"only {batches[:, 0].tolist()}"
                raise ValueError(f"the global tensor must have a row for each batch index of the input, got {got}")
            return RowLinks(targets, len(rows))

        return self._links(self._slot("items", key, items), build)

    def batch_rows(self, key: MapKey) -> list[torch.Tensor]:
        """For each batch index from 0 to the manager's highest, the rows of a map or field: int64, ascending."""
        origins = self.origins()
        starts, entries = self.cell_links(key, origins)._current_groups()
        derived, entry = self._slot("sizes", key, origins)
        if entry not in derived:
            derived[entry] = _batch_sizes(self._points(origins), starts)
        return list(entries.long().split(derived[entry])) if derived[entry] else []

    def _route(self, key: MapKey, window: Window, transposed: bool, backward: bool) -> Route:
        """`output_key` without expansion and `pairs`, in the one look-up that most layers need."""
        derived, entry = self._family(key).derived, (key[0], window.signature, transposed)
        found = derived.get(entry)
        if found is None:
            output = self.output_key(key, window, transposed)
            pairs = self.pairs(key, output, window, transposed, backward)
            found = derived[entry] = (
                None if output == key else MapKey(*output),
                pairs,
                len(pairs.input),
                len(pairs.output),
            )
        return key if found[0] is None else self._held(found[0]), found[1], found[2], found[3]

    def _insert(self, coordinates: torch.Tensor, tensor_stride: Any, name: str, source: MapKey | None) -> MapKey:
        coordinates = self._checked_points("coordinates", coordinates)
        stride = as_ints("tensor_stride", tensor_stride, self.dimension, 0)
        if any(stride):  # Only the result of global pooling has a stride of 0.
            as_ints("tensor_stride", stride, self.dimension, 1)
        voxel_size = [1.0] * self.dimension if coordinates.is_floating_point() else ()
        rows = CoordinateMap._of(coordinates, stride, voxel_size=voxel_size)
        key = self._add(rows, name, source and self._family(source))
        key._family.inserted.add(rows.tensor_stride)
        self._note_batches(rows._cached)
        return key

    def _insert_field(self, points: torch.Tensor, tensor_stride: Any = 1, name: str = "") -> MapKey:
        numbers = self._checked_points("points", points)
        stride = tuple(as_ints("tensor_stride", tensor_stride, self.dimension, 1))
        refuse_tracers(points)
        if points.is_floating_point():
            # Maps round a batch index down and look-ups to the nearest, so a fraction would lose its point.
            batches = numbers[:, :1].to(torch.promote_types(points.dtype, torch.float32)).round().to(points.dtype)
            copy = torch.cat([batches, points[:, 1:]], 1)
        else:
            copy = numbers.clone()
        family = self._named_family(name) if name and name not in self._families else self._new_family(name or "field")
        family.field = (stride, CachedTensors.complete(lambda: CachedTensors((copy,))))
        self._note_batches(family.field[1])
        return family.key(stride)

    @builds
    def _list_source_rows(self, key: MapKey) -> MapKey:
        points = self._points(key)[self.source_rows(key)[1]]
        family = self._new_family("field")
        family.field = ((1,) * self.dimension, CachedTensors((points,)))
        field = family.key(family.field[0])
        if not CachedTensors.is_capturing(points):
            derived, entry = self._slot("source", key, key)
            derived[entry] = field
        return field

    @builds
    def _voxelize(self, key: MapKey, tensor_stride: Any, name: str) -> MapKey:
        rows = CoordinateMap.of_points(unwrapped(self._points(key)).detach(), tensor_stride)
        cells = self._add(rows, name, self._family(key))
        cells._family.inserted.add(rows.tensor_stride)
        self._links(
            self._slot("cells", key, cells, False), lambda: RowLinks.of_index(rows._arrays().inverse, len(rows))
        )
        return cells

    @builds
    def _prune(self, key: MapKey, keep: torch.Tensor) -> MapKey:
        rows = self[key]
        if keep.shape != (len(rows),):
            raise ValueError(f"the mask must have shape [{len(rows)}], one for each row, got {list(keep.shape)}")
        kept = rows.pruned(keep.to(self.device, torch.uint8))
        pruned = self._add_apart(kept, "pruned", self._family(key))
        index = kept._arrays().unique_index
        self._links(self._slot("cells", pruned, key, True), lambda: RowLinks.of_index(index, len(rows)))
        return pruned

    def _coarsened(self, key: MapKey, stride: Stride, name: str) -> MapKey:
        rows, source = self[key], self._family(key)
        family = self._named_family(name) if name else source
        if stride not in family.maps:
            coarse = rows._coarsened(stride)
            if not family.maps:
                self._naming.relate(source, family, stride)
            # Of two threads, the first one's map stays.
            family.maps.setdefault(stride, coarse)
        return family.key(stride)

    def _add(self, rows: CoordinateMap, name: str = "", source: Family | None = None) -> MapKey:
        stride = rows.tensor_stride
        family = self._named_family(name) if name else self._naming.home(self._named_family(""), source, stride)
        if family is None or family.field is not None or family.maps.setdefault(stride, rows) is not rows:
            return self._add_apart(rows, name or "map", source)
        if source is not None and source.field is not None:
            self._naming.relate(source, family, stride)
        return family.key(stride)

    def _add_apart(self, rows: CoordinateMap, stem: str, source: Family | None) -> MapKey:
        """Under a new name, so that striding cannot land on another tensor's rows."""
        family = self._new_family(stem)
        family.maps[rows.tensor_stride] = rows
        if source is not None:
            self._naming.relate(source, family, rows.tensor_stride)
        return family.key(rows.tensor_stride)

    def _note_batches(self, rows: Any) -> None:
        self._unlisted.append(rows)
        if len(self._unlisted) > _MAX_UNLISTED:
            self._reduce_unlisted()

    @builds
    def _reduce_unlisted(self) -> None:
        if not CachedTensors.is_capturing(self._unlisted[0].value[0]):
            batches = torch.cat([column.double() for column in self._unlisted_batches()])
            self._unlisted = [CachedTensors((batches.unique()[:, None],))]

    def _unlisted_batches(self) -> list[torch.Tensor]:
        return [unwrapped(rows.get()[0]).detach()[:, 0] for rows in self._unlisted]

    @builds
    def _list_origins(self) -> None:
        known = [] if self._origin is None else [self._points(self._origin)[:, 0]]
        batches = torch.cat([_as_batch_indices(column) for column in self._unlisted_batches()] + known).sort()[0]
        zeros = (0,) * self.dimension
        rows = CoordinateMap._of(torch.nn.functional.pad(batches[:, None], [0, self.dimension]), zeros)
        if not known or len(rows) > len(known[0]):
            self._origin = self._add(rows, "", self._named_family(""))
        self._unlisted = []


def _as_batch_indices(column: torch.Tensor) -> torch.Tensor:
    """As int32. Only a field can hold a value that is none, because a field is not checked when it is made."""
    if column.dtype != torch.int32:
        wide = column.double()
        strays = column[~((wide >= -(2**31)) & (wide < 2**31))]
        if len(strays):
            raise ValueError(f"a field's batch indices must be finite and fit int32, got {strays[0].item()}")
    return column.int()


@builds
def _batch_sizes(origins: torch.Tensor, starts: torch.Tensor) -> list[int]:
    batches, counts = torch.stack([origins[:, 0], starts[1:] - starts[:-1]]).tolist()
    if batches and batches[0] < 0:
        raise ValueError(f"batch indices must not be negative to list the batch's items, got {batches[0]}")
    if batches and batches[-1] - len(batches) >= _MAX_ABSENT_ITEMS:
        raise ValueError(
            f"batch indices must leave at most {_MAX_ABSENT_ITEMS} items empty to list the batch's items, "
            f"got {len(batches)} indices up to {batches[-1]}"
        )
    sizes = [0] * (max(batches, default=-1) + 1)
    for batch, count in zip(batches, counts):
        sizes[batch] = count
    return sizes


def _with_families(state: dict[str, Any]) -> dict[str, Any]:
    """Converts the state of a manager that held its maps in one dictionary. Its keys keep nothing alive."""
    state = dict(state)
    maps, fields, inserted = state.pop("_maps"), state.pop("_fields"), state.pop("_inserted")
    families = {name: Family(name) for name in ("", *(key.name for key in (*maps, *fields)))}
    for key, rows in maps.items():
        families[key.name].maps[key.tensor_stride] = rows
    for key in inserted:
        families[key.name].inserted.add(key.tensor_stride)
    for key, points in fields.items():
        families[key.name].field = (key.tensor_stride, CachedTensors((points,)))
    for name, family in families.items():
        if name and family.maps:  # A transposed layer went to the maps named "".
            family.relatives = dict.fromkeys(families[""].maps, families[""])
    del state["_derived"]
    unlisted = state.pop("_new_to_origin")
    return {**state, "_families": list(families.values()), "_named": families, "_names_made": 0, "_unlisted": unlisted}
