"""The rules that decide on which cells a layer's output lies. Each front end brings its own."""

from __future__ import annotations

from fatops.sparse._cache import Family, Stride

_CELLS: Stride = ()
"""Among a field's relatives, the family of the cells that hold its points."""


class Naming:
    def home(self, unnamed: Family, source: Family | None, stride: Stride) -> Family | None:
        """The family in which a map of `stride` belongs, or None for a new one.

        A transposed layer lands on that family's map of its stride. A new map joins the family if it has none yet.

        Args:
            unnamed: The family with the name "".
            source: That of the map or field from which it is made; None for a user's coordinates.
        """
        raise NotImplementedError

    def relate(self, source: Family, result: Family, stride: Stride) -> None:
        """Is told that a map of `stride`, made from `source`, has been put into another family."""


class OwnCells(Naming):
    """A tensor and its descendants keep to themselves, as if nothing else were in the manager."""

    def home(self, unnamed: Family, source: Family | None, stride: Stride) -> Family | None:
        if source is not None and source.field is None:
            return source if stride in source.maps else source.relatives.get(stride, source)
        if source is not None and _CELLS in source.relatives:
            return source.relatives[_CELLS]
        return None if any(map(any, unnamed.maps)) else unnamed

    def relate(self, source: Family, result: Family, stride: Stride) -> None:
        if source.field is not None:
            source.relatives.setdefault(_CELLS, result)
            return
        # Only finer grids are inherited, so a tensor that is pruned again and again keeps no chain of ancestors.
        for finer, family in {**source.relatives, **dict.fromkeys(source.maps, source)}.items():
            if finer != stride and all(finer) and all(own <= step for own, step in zip(finer, stride)):
                result.relatives[finer] = family
