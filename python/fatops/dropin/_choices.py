"""The names that a user leaves out or adds. They travel in the environment, so child processes have them too."""

from __future__ import annotations

import os

from fatops.dropin._names import BUILDS, ENTRIES, Entry

SKIP_VARIABLE = "FATOPS_DROPIN_SKIP"
ALIAS_VARIABLE = "FATOPS_DROPIN_ALIAS"


class Choices:
    """`skip` is names, and `aliases` is `name=served` pairs, each separated by commas."""

    def __init__(self, skip: str = "", aliases: str = "") -> None:
        self.skipped = _items(skip)
        self.aliases = {name.strip(): served.strip() for name, _, served in (a.partition("=") for a in _items(aliases))}

    @classmethod
    def from_environment(cls) -> Choices:
        return cls(os.environ.get(SKIP_VARIABLE, ""), os.environ.get(ALIAS_VARIABLE, ""))

    def check(self) -> None:
        """A misspelt name would otherwise do nothing, without a word."""
        names = {entry.name for entry in (*ENTRIES, *BUILDS)}
        hint = "`fatops run --list` shows them"
        for name, served in self.aliases.items():
            if not all(part.isidentifier() for part in name.split(".")) or served not in names:
                raise ValueError(f"an alias must be NAME=the name of a drop-in ({hint}), got '{name}={served}'")
        for name in self.skipped:
            parts = name.split(".")
            endings = [".".join(parts[start:]) for start in range(len(parts))]
            if not any(is_within(served, ending) for served in (*names, *self.aliases) for ending in endings):
                raise ValueError(f"skip must hold names of drop-ins, or their packages ({hint}), got {name!r}")

    def skips(self, name: str) -> bool:
        return any(is_within(name, skipped) for skipped in self.skipped)

    def alias(self, name: str, table: list[Entry]) -> Entry | None:
        """The entry that the user has vouched for, whatever the original is."""
        served = self.aliases.get(name)
        return next((entry for entry in table if entry.name == served), None) if served else None

    def candidates(self, name: str, table: list[Entry]) -> list[Entry]:
        # An aliased package brings all of its own submodules.
        if name.rpartition(".")[0] in self.aliases:
            return []
        return [entry for entry in table if entry.matches(name) and not self.skips(entry.name)]


def is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(package + ".")


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
