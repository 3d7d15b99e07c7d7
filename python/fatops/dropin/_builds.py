"""Answers `torch.utils.cpp_extension.load`, so that a fork keeps its own Python and still needs no compiler."""

from __future__ import annotations

import os
import sys

from fatops.dropin._choices import Choices
from fatops.dropin._loaders import stand_in_spec
from fatops.dropin._names import BUILDS, Entry
from fatops.dropin._originals import are_listed, cpp_fingerprint, read_with_headers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

BUILDER = "torch.utils.cpp_extension"


def intercept(builder: ModuleType, choices: Callable[[], Choices | None]) -> None:
    """`choices` gives None once the drop-ins are off, for callers that still hold this `load`."""
    import functools

    build = builder.load
    if hasattr(build, "__fatops__"):
        return

    @functools.wraps(build)
    def load(name: str, sources: Any, *arguments: Any, **options: Any) -> Any:
        compile_it = functools.partial(build, name, sources, *arguments, **options)
        chosen = choices()
        if chosen is None or chosen.skips(name) or not options.get("is_python_module", True):
            return compile_it()
        alias = chosen.alias(name, BUILDS)
        if alias is not None:
            return _stand_in(name, alias)
        files = [sources] if isinstance(sources, (str, os.PathLike)) else sources
        texts = read_with_headers(files, options.get("extra_include_paths") or ())
        if any(map(cpp_fingerprint, texts)):
            # Copies are often built under a name of their own, to keep them apart in PyTorch's build folder.
            for known in BUILDS:
                if are_listed(known, texts):
                    return compile_it() if chosen.skips(known.name) else _stand_in(name, known)
        entry = next(iter(chosen.candidates(name, BUILDS)), None)
        return compile_it() if entry is None else _answer(entry, texts, compile_it)

    vars(load)["__fatops__"] = build
    vars(builder)["load"] = load


def release(builder: ModuleType) -> None:
    vars(builder)["load"] = getattr(builder.load, "__fatops__", builder.load)


def _answer(entry: Entry, sources: list[str], compile_it: Callable[[], Any]) -> Any:
    """Edited kernels may compute something else, so they get their build wherever that works."""
    import warnings

    if not are_listed(entry, sources):
        try:
            return compile_it()
        except Exception as error:
            text = "".join(sources)
            if ".def(" in text and f'"{entry.marker_text}"' not in text:
                raise  # It is another extension of the same name.
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"the extension {entry.name!r} did not build ({reason}), so fatops' operators run in its place. Its "
                f"sources are not the ones that fatops knows. If they compute the same, `fatops run --alias "
                f"{entry.name}={entry.name}` saves the attempt; if they do not, use `--skip {entry.name}`",
                RuntimeWarning,
                stacklevel=3,
            )
    return _stand_in(entry.name, entry)


def _stand_in(name: str, entry: Entry) -> ModuleType:
    from importlib.util import module_from_spec

    spec: Any = stand_in_spec(name, entry.stand_in)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    # NVIDIA's loader drops the result and imports the name. The other names could be a user's own modules.
    if entry.name.endswith("_plugin"):
        sys.modules[name] = module
    return module
