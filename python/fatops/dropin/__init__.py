"""Runs other projects' unedited code on fatops' operators, by replacing their extensions when they are imported."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Iterable, Mapping

from fatops.dropin._choices import ALIAS_VARIABLE, SKIP_VARIABLE, Choices
from fatops.dropin._hook import FINDER
from fatops.dropin._loaders import REPLACED
from fatops.dropin._names import BUILDS, ENTRIES
from fatops.dropin._patch import patch, unpatch

__all__ = ["disable", "enable", "is_enabled", "patch", "replaced", "served", "unpatch"]

_HERE = os.path.dirname(os.path.abspath(__file__))
_SITE_FOLDER = os.path.join(_HERE, "_site")
_STARTUP_VARIABLE = "FATOPS_DROPIN_STARTUP"  # fatops-run.pth reads it.

_users_choices: dict[str, str] = {}
"""What the two variables held before `enable` added to them."""


def enable(skip: Iterable[str] = (), aliases: Mapping[str, str] | None = None) -> None:
    """Turns the drop-ins on, in this process and in those that it starts. Call it before importing the model.

    Args:
        skip: Names of `served()`, or packages above them, to leave to their originals.
        aliases: More names to replace, each with the name of `served()` that replaces it. These are replaced whatever
            the original is, so `{"op": "op"}` replaces an edited copy of `op`.
    """
    _choose(skip, {} if aliases is None else aliases)
    was_enabled = is_enabled()
    FINDER.install()
    os.environ[_STARTUP_VARIABLE] = os.path.join(_HERE, "_startup.py")
    _set("PYTHONPATH", os.pathsep.join([_SITE_FOLDER, *_users_python_path()]))
    if not was_enabled or aliases:
        _catch_up()


def disable() -> None:
    """Undoes `enable`. Later imports get the originals; code that already holds a drop-in keeps it."""
    FINDER.uninstall()
    _set(_STARTUP_VARIABLE, "")
    _set("PYTHONPATH", os.pathsep.join(_users_python_path()))
    while _users_choices:
        _set(*_users_choices.popitem())


def is_enabled() -> bool:
    return FINDER in sys.meta_path


def served() -> dict[str, str]:
    """Each name that the drop-ins replace, in an import or in `cpp_extension.load`, and the projects that use it."""
    users: dict[str, dict[str, None]] = {}
    for entry in (*ENTRIES, *BUILDS):
        users.setdefault(entry.name, {})[entry.users] = None
    return {name: ", ".join(projects) for name, projects in users.items()}


def replaced() -> list[str]:
    """The modules that this process has got from fatops in place of the originals, in order."""
    return list(REPLACED)


def _choose(skip: Iterable[str], aliases: Mapping[str, str]) -> None:
    names = [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"skip must be a list of names, got {skip!r}")
    if not isinstance(aliases, Mapping):
        raise TypeError(f"aliases must be a dictionary from names to names of drop-ins, got {aliases!r}")
    added = {SKIP_VARIABLE: names, ALIAS_VARIABLE: [f"{name}={served}" for name, served in aliases.items()]}
    texts = {key: ",".join(filter(None, [os.environ.get(key), *items])) for key, items in added.items()}
    Choices(texts[SKIP_VARIABLE], texts[ALIAS_VARIABLE]).check()
    for variable, text in texts.items():
        if added[variable]:
            _users_choices.setdefault(variable, os.environ.get(variable, ""))
            _set(variable, text)


def _catch_up() -> None:
    from fatops.dropin._late import imported_originals, repeat_failed_imports

    missed = [*imported_originals(), *repeat_failed_imports()]
    if missed:
        warnings.warn(
            f"fatops.dropin.enable() came after the import of {', '.join(missed)}, which it cannot change now. Restart "
            "Python or the notebook's kernel and call it before that import, or use `fatops run`",
            RuntimeWarning,
            stacklevel=3,
        )


def _users_python_path() -> list[str]:
    text = os.environ.get("PYTHONPATH")
    return [folder for folder in text.split(os.pathsep) if folder != _SITE_FOLDER] if text else []


def _set(variable: str, text: str) -> None:
    if text:
        os.environ[variable] = text
    else:
        os.environ.pop(variable, None)
