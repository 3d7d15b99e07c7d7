"""Finds the code behind the import in progress, and tells whether it can do without the module."""

from __future__ import annotations

import ast
import linecache
import sys
from types import FrameType
from typing import Iterator


def importers_file() -> str | None:
    return next((frame.f_globals.get("__file__") for frame in _frames() if not _is_import_system(frame)), None)


def import_is_optional() -> bool:
    """Whether the import in progress only asks if a module exists, or is written to survive its absence."""
    for frame in _frames():
        if _module_of(frame) == "importlib.util":
            return True
        if not _is_import_system(frame):
            break
    else:
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # The file has been edited since.
        return False
    return any(_survives_errors(block) and frame.f_lineno in _lines_of(block) for block in ast.walk(tree))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_import_system(frame: FrameType) -> bool:
    return _module_of(frame).startswith(("importlib", "_frozen_importlib", "fatops.dropin"))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _survives_errors(block: ast.AST) -> bool:
    if isinstance(block, ast.With):
        return any("suppress" in ast.dump(item) for item in block.items)
    return isinstance(block, ast.Try) and any(
        not isinstance(handler.body[-1], ast.Raise) and _catches_import_errors(handler) for handler in block.handlers
    )


def _catches_import_errors(handler: ast.ExceptHandler) -> bool:
    caught = {"ModuleNotFoundError", "ImportError", "Exception", "BaseException"}
    return handler.type is None or any(getattr(node, "id", "") in caught for node in ast.walk(handler.type))


def _lines_of(block: ast.AST) -> set[int]:
    return {getattr(node, "lineno", 0) for line in getattr(block, "body", ()) for node in ast.walk(line)}
