"""What `enable` can still do for modules that were imported before it.

A module that caught the failure of an extension's import keeps no trace of it, so this reads the modules' source.
"""

from __future__ import annotations

import ast
import re
import sys
from importlib.util import find_spec, resolve_name
from types import ModuleType
from typing import Iterator

from fatops.dropin._choices import is_within
from fatops.dropin._hook import FINDER
from fatops.dropin._loaders import REPLACED
from fatops.dropin._names import BUILDS, ENTRIES, FALLBACK

_UNRELATED = {"__main__", "fatops", "numpy", "torch"}
"""The first may not have reached its imports yet. The others are most of what there is to read."""


def imported_originals() -> list[str]:
    """The modules that would have been replaced, had the hook been there when they were imported."""
    return [
        name
        for name, module in list(sys.modules.items())
        if name not in REPLACED
        and (name in FINDER.choices.aliases or FINDER.choices.candidates(name, ENTRIES))
        and getattr(FINDER.choose(name, getattr(module, "__spec__", None)), "how", FALLBACK) != FALLBACK
    ]


def repeat_failed_imports() -> list[str]:
    """Repeats each import whose failure changed nothing else. Returns the modules that need more than that."""
    words = {name.partition(".")[0] for name in (*(entry.name for entry in ENTRIES), *FINDER.choices.aliases)}
    stuck = []
    for name, module in list(sys.modules.items()):
        source = "" if name.partition(".")[0] in _UNRELATED or name in REPLACED else _source_of(module)
        # Parsing every module would take seconds. The module's own name counts, for its relative imports.
        attempts = [attempt.partition("except")[0] for attempt in source.split("try:")[1:]]
        imports = " ".join(f"{name} {attempt}" for attempt in attempts if "import" in attempt)
        is_suspect = "cpp_extension" in source or words.intersection(re.findall(r"\w+", imports))
        if is_suspect and not _mend(module, source):
            stuck.append(name)
    return stuck


def _mend(module: ModuleType, source: str) -> bool:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has been edited since.
        return True
    mended = not any(_builds_a_served_extension(node) for node in _at_import_time(tree))
    for block in _at_import_time(tree):
        if not isinstance(block, ast.Try) or not block.handlers:
            continue
        imported = (name for line in block.body for node in _at_import_time(line) for name in _imported(node, module))
        if not any(_was_missed(name) for name in imported):
            continue
        if _only_imports_and_reports(block):
            again = ast.parse("")
            again.body = [block]
            exec(compile(again, str(module.__file__), "exec"), vars(module))
        else:
            mended = False
    return mended


def _only_imports_and_reports(block: ast.Try) -> bool:
    """Whether the failure left no flag or fallback behind, on which the rest of the module may have built."""
    reports = [line for handler in block.handlers for line in handler.body]
    return (
        all(isinstance(line, (ast.Import, ast.ImportFrom)) for line in block.body)
        and all(isinstance(line, (ast.Pass, ast.Expr)) for line in reports)
        and not (block.orelse or block.finalbody)
    )


def _at_import_time(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)):
        for child in ast.iter_child_nodes(node):
            yield from _at_import_time(child)


def _imported(node: ast.AST, module: ModuleType) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        try:
            package = resolve_name("." * node.level + (node.module or ""), module.__package__)
        except (ImportError, ValueError):  # A relative import in a module that is used outside its package.
            return []
        return [package, *(f"{package}.{alias.name}" for alias in node.names)]
    return _names_given_to("import_module", node)


def _builds_a_served_extension(node: ast.AST) -> bool:
    names = _names_given_to("load", node)
    return any(FINDER.choices.candidates(name, BUILDS) or FINDER.choices.alias(name, BUILDS) for name in names)


def _names_given_to(function: str, node: ast.AST) -> list[str]:
    if not isinstance(node, ast.Call) or getattr(node.func, "attr", getattr(node.func, "id", "")) != function:
        return []
    given = [*node.args[:1], *(keyword.value for keyword in node.keywords if keyword.arg == "name")]
    # Python 3.7 calls a string's node Str, and later versions Constant.
    values = [ast.literal_eval(value) for value in given if type(value).__name__ in ("Str", "Constant")]
    return [value for value in values if isinstance(value, str)]


def _was_missed(name: str) -> bool:
    """Whether an import of `name` has not succeeded, and the hook has a part in it now."""
    parent = name.rpartition(".")[0]
    if name in sys.modules or FINDER.choices.skips(name):
        return False
    if parent and not hasattr(sys.modules.get(parent), "__path__"):
        return False
    is_served = FINDER.choices.candidates(name, ENTRIES) or FINDER.choices.alias(name, ENTRIES)
    return bool(is_served or any(is_within(entry.name, name) for entry in ENTRIES)) and find_spec(name) is not None


def _source_of(module: object) -> str:
    namespace = getattr(module, "__dict__", {})
    file = namespace.get("__file__")
    # One that is still being imported has called `enable` itself, and its imports are yet to come.
    if (
        not isinstance(file, str)
        or not file.endswith(".py")
        or getattr(namespace.get("__spec__"), "_initializing", False)
    ):
        return ""
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as stream:
            return stream.read()
    except OSError:
        return ""
