"""The import hook.

`_startup.py` loads this and the modules that it imports at every Python start, without the `fatops` package around
them. So they import only what the interpreter has loaded anyway: `typing` alone would take longer than all of them.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from fatops.dropin._builds import BUILDER, intercept, release
from fatops.dropin._choices import Choices
from fatops.dropin._loaders import (
    REPLACED,
    STAND_INS,
    AmendingLoader,
    FallbackLoader,
    StandInLoader,
    assign_stand_in,
    stand_in_spec,
)
from fatops.dropin._names import AMEND, ENTRIES, FALLBACK, Entry
from fatops.dropin._originals import fits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable, Sequence

_FATOPS_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


class Finder:
    """Goes first in `sys.meta_path`, where it wins over a broken build and over a repository's own folders."""

    def __init__(self) -> None:
        self.choices = Choices()

    def install(self) -> None:
        self.choices = Choices.from_environment()
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        if BUILDER in sys.modules:
            self._intercept_builds(sys.modules[BUILDER])

    def uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if BUILDER in sys.modules:
            release(sys.modules[BUILDER])
        while REPLACED:
            _, undo = REPLACED.popitem()
            undo()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name == "fatops":
            # The stand-ins need it, also in a child that has lost the parent's working directory or sys.path.
            return _find_original(name, path) or PathFinder.find_spec(name, [_FATOPS_PARENT])
        if name == BUILDER:
            return _amended(_find_original(name, path), self._intercept_builds)
        if name.startswith("fatops."):
            return None
        # A package that was replaced has the stand-in's folder first, and then the original's.
        folder = str(next(iter(path or ()), ""))
        in_stand_in = folder.startswith(STAND_INS)
        if self.choices.skips(name) or name in self.choices.aliases or self.choices.candidates(name, ENTRIES):
            original = _find_original(name, list(path or ())[1:] if in_stand_in else path)
            entry = self.choose(name, original)
            if entry is not None and entry.how == AMEND:
                return _amended(original, lambda module: assign_stand_in(entry, module))
            if (
                entry is not None
                and entry.how == FALLBACK
                and original is not None
                and name not in self.choices.aliases
            ):
                original.loader = FallbackLoader(original.loader, entry)  # type: ignore[assignment]
            elif entry is not None:
                return stand_in_spec(name, entry.stand_in, entry.how, original)
            if original is not None:
                return original
        return stand_in_spec(name, os.path.join(folder, name.rpartition(".")[2])) if in_stand_in else None

    def choose(self, name: str, original: ModuleSpec | None) -> Entry | None:
        """The entry that answers to `name`, where an import would otherwise find `original`."""
        if self.choices.skips(name):
            return None
        fitting = (
            entry
            for entry in self.choices.candidates(name, ENTRIES)
            if fits(entry, original)
            and (not entry.part_of or self._replaces(entry.part_of))
            and (not entry.near or _is_near(entry.near, name, original))
            and not (entry.placeholder and _import_is_optional())
        )
        return self.choices.alias(name, ENTRIES) or next(fitting, None)

    def _replaces(self, package: str) -> bool:
        return isinstance(getattr(self.find_spec(package), "loader", None), StandInLoader)

    def _intercept_builds(self, builder: ModuleType) -> None:
        intercept(builder, lambda: self.choices if self in sys.meta_path else None)


FINDER = Finder()


def _find_original(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    for finder in sys.meta_path:
        # By module, since the hook of a second copy of fatops would ask this one in turn.
        if type(finder).__module__ != __name__ and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path)
            if spec is not None:
                return spec
    return None


def _is_near(file: str, name: str, original: ModuleSpec | None) -> bool:
    from fatops.dropin._importers import importers_file

    parent = name.rpartition(".")[0]
    searched = getattr(sys.modules.get(parent), "__path__", ()) if parent else sys.path
    neighbours = [importers_file(), getattr(original, "origin", None)]
    folders = [*map(os.path.dirname, filter(None, neighbours)), *(searched if original is None else ())]
    return any(isinstance(folder, str) and os.path.isfile(os.path.join(folder, file)) for folder in folders)


def _import_is_optional() -> bool:
    from fatops.dropin._importers import import_is_optional

    return import_is_optional()


def _amended(original: ModuleSpec | None, amend: Callable[[ModuleType], None]) -> ModuleSpec | None:
    if original is not None:
        original.loader = AmendingLoader(original.loader, amend)  # type: ignore[assignment]
    return original
