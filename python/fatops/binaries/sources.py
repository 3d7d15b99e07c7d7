"""Turns a word on the command line into binaries: it names a file, a wheel, a folder or an installed package."""

from __future__ import annotations

import csv
import os
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Iterable, Iterator

from fatops.binaries.contents import (
    MAGIC_BYTES,
    Binary,
    UnreadableError,
    may_hold_gpu_code,
    opened,
    read_binary,
    read_member,
)
from fatops.binaries.wheels import is_wheel, read_wheel


def read_source(source: str) -> list[Binary]:
    """A single file always gives one entry. A collection gives those that hold GPU code or cannot be read."""
    try:
        if os.path.isdir(source):
            return _worth_listing(_read_files(_files_below(source)))
        if os.path.lexists(source):
            with opened(source) as file:
                if is_wheel(file.read(MAGIC_BYTES)):
                    return _worth_listing(read_wheel(source, file))
                return [read_binary(source, file)]
        installed = _files_of_module(source) or _files_of_distribution(source)
        if not installed:
            raise UnreadableError("there is no such file, folder or installed package")
        return _worth_listing(_read_files(installed))
    except UnreadableError as error:
        return [Binary(source, error=str(error))]


def _worth_listing(binaries: Iterable[Binary]) -> list[Binary]:
    return [binary for binary in binaries if binary.fatbins or binary.error]


def _read_files(paths: Iterable[str]) -> Iterator[Binary]:
    # A library often has several names.
    seen = set()
    for path in filter(os.path.isfile, paths):
        if os.path.realpath(path) in seen:
            continue
        seen.add(os.path.realpath(path))
        try:
            with opened(path) as file:
                start = file.read(MAGIC_BYTES)
                if may_hold_gpu_code(start):
                    yield read_member(path, file)
                elif is_wheel(start) and path.endswith((".whl", ".egg", ".conda")):
                    yield from read_wheel(path, file)
        except UnreadableError as error:
            yield Binary(path, error=str(error))


def _files_below(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise UnreadableError(f"{error.filename}: {error.strerror}")

    return sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder, onerror=refuse) for name in names)


def _files_of_module(name: str) -> list[str]:
    """`importlib.util.find_spec` would import the parents, and could be answered by a drop-in."""
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts):
        return []
    spec = _find_top_level(parts[0])
    for part in parts[1:]:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None:
        return []
    folders = spec.submodule_search_locations
    return [file for folder in folders for file in _files_below(folder)] if folders else [str(spec.origin)]


def _find_top_level(name: str) -> ModuleSpec | None:
    finders = (each for each in sys.meta_path if not type(each).__module__.startswith("fatops."))
    return next(filter(None, (each.find_spec(name, None) for each in finders if hasattr(each, "find_spec"))), None)


def _files_of_distribution(name: str) -> list[str]:
    """By the name that pip knows. Python 3.7 has no `importlib.metadata`."""

    def normalised(project: str) -> str:
        return re.sub(r"[-_.]+", "_", project).lower()

    for folder in sys.path:
        for record in Path(folder).glob("*.dist-info/RECORD"):
            if normalised(record.parent.name.partition("-")[0]) == normalised(name):
                rows = csv.reader(record.read_text(encoding="utf-8", errors="replace").splitlines())
                return sorted(os.path.normpath(os.path.join(folder, row[0])) for row in rows if row)
    return []
