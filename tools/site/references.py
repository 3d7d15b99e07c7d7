"""The API references: mkdocstrings reads Python's docstrings, and Doxygen reads the headers."""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
from pathlib import Path

_PYTHON = """# Python API

This page is generated from the docstrings. It lists [the public API](../compatibility.md#what-is-public), and the
[operators' pages](../operators/README.md) give the formulas and examples.
"""
_CPP = """# C and C++ API

This reference is generated from the headers. [The C++ API](../cpp.md) and [the C API](../c.md) explain how to link and
call the library. There are also indexes of [all C++ names](cpp/namespacefatops.html) and
[all types](cpp/annotated.html).

| header | holds |
|---|---|
"""
_DOXYFILE = """
PROJECT_NAME = fatops
FULL_PATH_NAMES = NO
CASE_SENSE_NAMES = YES
EXTRACT_ALL = YES
EXCLUDE_SYMBOLS = detail
MULTILINE_CPP_IS_BRIEF = YES
MACRO_EXPANSION = YES
EXPAND_ONLY_PREDEF = YES
PREDEFINED = FATOPS_API= FATOPS_C_API=
SORT_MEMBER_DOCS = NO
HAVE_DOT = NO
GENERATE_LATEX = NO
QUIET = YES
WARN_IF_INCOMPLETE_DOC = NO
"""
_OPENING_COMMENT = re.compile(r"\A(?://.*\n)+|\A/\*(?s:.*?)\*/\n")


def files(root: Path) -> dict[str, str | bytes]:
    headers = {path.name: path.read_text(encoding="utf-8") for path in sorted(root.glob("include/fatops/*.h"))}
    record = (root / "tests" / "release" / "api.txt").read_text(encoding="utf-8")
    return {"python.md": _python_page(record), "cpp.md": _cpp_page(headers), **_doxygen(headers)}


def _python_page(record: str) -> str:
    """A section for each module, with the names of the API's record."""
    names = sorted(set(re.findall(r"^python ([\w.]+)", record, re.MULTILINE)), key=str.lower)
    classes = set(re.findall(r"^python ([\w.]+): ", record, re.MULTILINE))
    modules: dict[str, list[str]] = {}
    for name in names:
        parent = name.rpartition(".")[0]
        members = [other.rpartition(".")[2] for other in names if other.rpartition(".")[0] == name]
        if parent not in classes and (name in classes or not members):
            options = {"members": [member for member in members if member == "__call__" or member[0] != "_"] or False}
            modules.setdefault(parent, []).append(f"::: {name}\n    options: {json.dumps(options)}\n")
    return "\n".join([_PYTHON, *(part for module in sorted(modules) for part in (f"## {module}\n", *modules[module]))])


def _opening_comment(header: str) -> list[str]:
    match = _OPENING_COMMENT.match(header)
    return [re.sub(r"^(//|/\*| \*(?!/)) ?| ?\*/$", "", line) for line in match[0].splitlines()] if match else []


def _cpp_page(headers: dict[str, str]) -> str:
    rows = []
    for name, text in headers.items():
        summary = re.split(r"[.:](?: |$)", " ".join(_opening_comment(text)))[0]
        rows.append(f"| [`fatops/{name}`](cpp/{name.replace('_', '__').replace('.', '_8')}.html) | {summary} |\n")
    return _CPP + "".join(rows)


def _doxygen(headers: dict[str, str]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for header, text in headers.items():
            # The opening comment holds formulas, whose layout must stay.
            comment = "\n".join(["/** @file", "@verbatim", *_opening_comment(text), "@endverbatim */\n"])
            (folder / header).write_text(comment + _OPENING_COMMENT.sub("", text), encoding="utf-8")
        subprocess.run(["doxygen", "-"], input=_DOXYFILE.encode(), cwd=folder, check=True)
        site = folder / "html"
        return {f"cpp/{path.relative_to(site)}": path.read_bytes() for path in site.rglob("*") if path.is_file()}
