"""Tells an import that the program depends on from one that it can do without."""

from __future__ import annotations

import ast
import linecache
import sys
from types import FrameType


def import_is_optional() -> bool:
    """Whether the import in progress only asks if a module exists, or is written to survive its absence."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame).startswith(("importlib", "_frozen_importlib", "fatops.dropin")):
        if _module_of(frame) == "importlib.util":
            return True
        frame = frame.f_back
    if frame is None:
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # The file has been edited since.
        return False
    return any(_survives_errors(block) and frame.f_lineno in _lines_of(block) for block in ast.walk(tree))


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
