"""Tells the originals that the stand-ins were checked against from forks and from users' own modules.

`originals.json` holds a fingerprint of each file, and where it was published. The standard modules are imported where
they are used, since every Python start reads this file while the drop-ins are on.
"""

from __future__ import annotations

import os
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from fatops.dropin._names import FALLBACK, REPLACE, Entry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Iterable

_NOTHING = ""
"""The fingerprint of a file that is absent or defines nothing, and so has no meaning that a program could rely on."""


def fits(entry: Entry, original: ModuleSpec | None) -> bool:
    """Whether the stand-in may take the place of `original`, the module that an import would otherwise find."""
    if not all(os.path.isfile(_beside(original, file)) for file in entry.marker_files):
        return False
    if entry.how == FALLBACK and original is not None:
        return bool(entry.marker_text) and entry.marker_text in _read(original.origin or "")
    if entry.how != REPLACE:
        return True
    file = str(original.origin) if original is not None and original.has_location else ""
    if isinstance(getattr(original, "loader", None), ExtensionFileLoader):
        return entry.stand_in not in _listed("python")
    if file and not (file.endswith(".py") and os.path.isfile(file)):
        return False
    source = _read(file)
    # setuptools writes the first into the stub that loads an egg's extension.
    if "def __bootstrap__" in source or (entry.marker_text and entry.marker_text in source):
        return True
    others = [_beside(original, other) for other in entry.relies_on]
    own, theirs = python_fingerprint(source), {python_fingerprint(_read(other)) for other in others}
    if own == _NOTHING:
        return theirs <= {_NOTHING}
    listed = _listed("python")
    is_listed = own in listed.get(entry.stand_in, ()) and theirs <= set().union(*listed.values())
    return is_listed and all(map(_kernels_fit, [file, *others]))


def _kernels_fit(python_file: str) -> bool:
    """A fork may have edited only the C++ or CUDA files that the module names."""
    import re

    folder = os.path.dirname(python_file)
    names = re.findall(r"""['"](\w+\.(?:cpp|cu))['"]""", _read(python_file))
    sources = read_with_headers([os.path.join(folder, below, name) for name in names for below in ("", "src")], ())
    return {cpp_fingerprint(source) for source in sources} <= {_NOTHING}.union(*_listed("c++").values())


def are_listed(entry: Entry, sources: Iterable[str]) -> bool:
    """Whether these texts of C++ and CUDA files are all from an extension that `entry` stands for."""
    return {cpp_fingerprint(source) for source in sources} <= {_NOTHING, *_listed("c++").get(entry.stand_in, ())}


def read_with_headers(files: Iterable[Any], include_folders: Iterable[Any]) -> list[str]:
    """The texts of `files`, and of the project's headers that they include, where kernels often are."""
    import re

    waiting, texts = [os.fspath(file) for file in files], {}
    while waiting:
        file = os.path.abspath(waiting.pop())
        if file not in texts:
            texts[file] = _read(file)
            for header in re.findall(r'#\s*include\s*"([^"]+)"', texts[file]):
                waiting += [os.path.join(folder, header) for folder in (os.path.dirname(file), *include_folders)]
    return list(texts.values())


def takes_other_arguments(original: ModuleType, stand_in: ModuleType) -> bool:
    """Whether a compiled module is a fork with its own interface. pybind11 puts each signature in the docstring."""
    import inspect
    import re

    for name, theirs in vars(original).items():
        ours = vars(stand_in).get(name) if name in vars(stand_in).get("__all__", [name]) else None
        signature = re.match(r"\w+\((.*)\) -> ", theirs.__doc__ or "") if callable(theirs) else None
        if signature and callable(ours):
            try:
                inspect.signature(ours).bind(*re.findall(r"\w+: ", signature[1]))
            except TypeError:
                return True
    return False


def python_fingerprint(source: str) -> str:
    """Leaves out what copying changes: licence headers, line endings and the path to NVIDIA's `dnnlib`.

    It reads lines, because tokens and syntax trees differ between versions of Python.
    """
    import re

    ignored = re.compile(r"\s*(#|$)|(from \S+ )?import (\S+ as )?dnnlib$")
    lines = [line for line in map(str.rstrip, source.splitlines()) if not ignored.match(line)]
    return _NOTHING if all(line.startswith("raise ") for line in lines) else _digest("\n".join(lines))


def cpp_fingerprint(source: str) -> str:
    """Leaves out comments and white space."""
    import re

    code = re.sub(r"//[^\n]*|/\*.*?\*/|\s+", "", source, flags=re.DOTALL)
    return _digest(code) if code else _NOTHING


def package_folders(spec: ModuleSpec | None) -> list[str]:
    return list(getattr(spec, "submodule_search_locations", None) or ())


def _beside(original: ModuleSpec | None, file: str) -> str:
    # A plain module counts as an empty folder, so that `../name` is a file beside it.
    folders = package_folders(original) or [getattr(original, "origin", None) or ""]
    paths = [os.path.normpath(os.path.join(folder, file)) for folder in folders if folder]
    return next(filter(os.path.isfile, paths), "")


def _read(file: str) -> str:
    if not os.path.isfile(file):
        return ""
    with open(file, encoding="utf-8-sig", errors="replace") as stream:
        return stream.read()


def _digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _listed(language: str) -> dict[str, dict[str, str]]:
    import json

    return json.loads(_read(os.path.join(os.path.dirname(__file__), "originals.json")))[language]
