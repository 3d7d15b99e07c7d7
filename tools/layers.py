"""Fails on an import or include that runs up the layers of docs/architecture.md, or in a circle.

It reads the sources and runs none of them. Imports inside functions count too.
"""

from __future__ import annotations

import argparse
import ast
import re
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

# From the bottom up. A file belongs to the layer whose pattern matches the longest start of its path.
LAYERS = {
    "plain types": r"include/fatops/(view|status|image|memory|inspect|allocator|c)\.h",
    "errors": r"ops/base/",
    "binary readers": r"ops/binaries/",
    "foundation": r"ops/core/",
    "operators": r"ops/|include/",
    "networks": r"ops/sparse_network/|include/fatops/(owned_)?(maps|network)\.h",
    "C and C++ API": r"ops/api/|include/fatops/(c_network|fatops)\.h",
    "binding": r"python/bindings/|python/fatops/_native\.",
    "helpers": r"python/fatops/(_arguments\.|_children\.|_files\.|reference/)",
    "array back ends": r"python/fatops/_(backends|cached)/",
    "Python operators": r"python/fatops/_",
    "package": r"python/fatops/__init__\.",
    "layers": r"python/fatops/(nn/|onnx/|sparse/|datasets/|binaries/|_for_dropins\.)",
    "drop-ins": r"python/fatops/dropin/",
    "commands": r"python/fatops/(bench/|cli/|demo/|doctor/|__main__\.)",
}
# `import fatops` has to give `fatops.dropin`, which loads a stand-in only when its original is imported.
ALLOWED = ("python/fatops/__init__.py", "python/fatops/dropin/__init__.py")
DROPINS, FOR_DROPINS = "python/fatops/dropin/", "python/fatops/_for_dropins.py"


class Use(NamedTuple):
    """An import or an include. Both files are given from the root."""

    source: str
    line: int
    target: str
    name: str = ""
    """What is imported from the target, if not all of it."""


def sources(root: Path) -> list[Path]:
    installed = root / "python" / "fatops" / "include"
    paths = [path for part in ("include", "ops", "python") for path in (root / part).rglob("*")]
    suffixes = (".h", ".cpp", ".cuh", ".cu", ".py", ".pyi")
    return sorted(path for path in paths if path.suffix in suffixes and installed not in path.parents)


def includes(root: Path, path: Path) -> Iterator[tuple[int, Path, str]]:
    for line, text in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text):
            places = [folder / name for folder in (path.parent, root / "ops", root / "include")]
            for place in [place for place in places if place.is_file()][:1]:
                yield line, place.resolve(), ""


def module_file(stem: Path) -> Path | None:
    forms = (stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi"))
    return next((form for form in forms if form.is_file()), None)


def imports(root: Path, path: Path) -> Iterator[tuple[int, Path, str]]:
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"), str(path))):
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        folder = root / "python"
        if isinstance(node, ast.ImportFrom):
            folder = (path.parents[node.level - 1] if node.level else folder).joinpath(*(node.module or "").split("."))
        for alias in node.names:
            whole, part = module_file(folder.joinpath(*alias.name.split("."))), module_file(folder)
            if whole or part:
                yield node.lineno, whole or part, "" if whole else alias.name


def uses(root: Path) -> Iterator[Use]:
    for path in sources(root):
        for line, target, name in (imports if path.suffix.startswith(".py") else includes)(root, path):
            use = Use(path.relative_to(root).as_posix(), line, target.relative_to(root).as_posix(), name)
            if (use.source, use.target) != ALLOWED:
                yield use


def layer_of(file: str) -> str | None:
    matches = {name: re.match(pattern, file) for name, pattern in LAYERS.items()}
    return max((name for name in LAYERS if matches[name]), key=lambda name: matches[name].end(), default=None)


def upward(use: Use) -> Iterator[str]:
    order, below, above = list(LAYERS), layer_of(use.source), layer_of(use.target)
    if below and above and order.index(below) < order.index(above):
        yield f"{use.source}:{use.line}: {use.target} is in the layer '{above}', which is above '{below}'"


def private_in_dropin(use: Use) -> Iterator[str]:
    if use.source.startswith(DROPINS) and not use.target.startswith((DROPINS, FOR_DROPINS)):
        private = re.search(r"/_(?!_)", f"{use.target}/{use.name}")
        if private:
            what = f"{use.name} of {use.target}" if use.name else use.target
            yield f"{use.source}:{use.line}: {what} is private; drop-ins use the public API and {FOR_DROPINS}"


def circles(edges: set[tuple[str, str]]) -> Iterator[str]:
    """At least one for each group of nodes that reach one another."""
    targets: dict[str, list[str]] = {}
    for source, target in sorted(edges):
        targets.setdefault(source, []).append(target)
    done: set[str] = set()

    def visit(path: list[str]) -> Iterator[str]:
        for target in targets.get(path[-1], []):
            if target in path:
                yield "a circle: " + " -> ".join([*path[path.index(target) :], target])
            elif target not in done:
                yield from visit([*path, target])
        done.add(path[-1])

    for start in targets:
        if start not in done:
            yield from visit([start])


def findings(root: Path) -> Iterator[str]:
    for path in sources(root):
        if layer_of(path.relative_to(root).as_posix()) is None:
            yield f"{path.relative_to(root)}: it is in no layer; add it to tools/layers.py"
    every_use = list(uses(root))
    for use in every_use:
        yield from upward(use)
        yield from private_in_dropin(use)
    files = {(use.source, use.target) for use in every_use}
    # Two folders of ops/ can depend on each other with no circle among their files.
    folders = {tuple("/".join(file.split("/")[:2]) for file in pair) for pair in files}
    yield from circles(files | {(a, b) for a, b in folders if a != b and a.startswith("ops/") and b.startswith("ops/")})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", default=Path(__file__).parents[1], help="the checkout")
    found = list(dict.fromkeys(findings(parser.parse_args().root.resolve())))
    for finding in found:
        print(finding)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
