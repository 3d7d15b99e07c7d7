"""Loads a stand-in under a foreign name, or amends an original with one, and keeps the record of both."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

from fatops.dropin._names import EXTEND, REPLACE, Entry
from fatops.dropin._originals import package_folders, takes_other_arguments

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

STAND_INS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "stand_ins")

REPLACED: dict[str, Callable[[], None]] = {}
"""Each module that was served, and the function that takes it back."""


def stand_in_spec(name: str, stem: str, how: str = REPLACE, original: ModuleSpec | None = None) -> ModuleSpec | None:
    """`stem` is a path below `stand_ins/`, or an absolute one."""
    stem = os.path.join(STAND_INS, stem)
    is_package = os.path.isdir(stem)
    file = os.path.join(stem, "__init__.py") if is_package else stem + ".py"
    if not os.path.isfile(file):
        return None
    # The original's folder may hold modules that the stand-in lacks.
    folders = [stem, *package_folders(original)] if is_package else package_folders(original)
    spec = ModuleSpec(name, StandInLoader(name, file, how, None if folders else original), origin=file)
    spec.has_location = True
    spec.submodule_search_locations = folders or None
    return spec


class StandInLoader(SourceFileLoader):
    def __init__(self, name: str, file: str, how: str, original: ModuleSpec | None) -> None:
        super().__init__(name, file)
        self._how = how
        self._original = original

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        namespace = vars(module)
        original, failure = self._load_original(module)
        if original is not None:
            is_fork = takes_other_arguments(original, module)
            ours = () if is_fork else namespace.get("__all__", set(namespace))
            namespace.update({k: v for k, v in vars(original).items() if not k.startswith("__") and k not in ours})
            namespace.pop("__all__", None)  # `import *` gives the original's other names too.
            if is_fork:
                return
        elif self._how == EXTEND:
            namespace["__getattr__"] = missing_operators(module.__name__, failure)
        _record(module, lambda: _forget(module))

    def _load_original(self, module: ModuleType) -> tuple[ModuleType | None, Exception | None]:
        from importlib.util import module_from_spec

        if self._original is None or self._original.loader is None:
            return None, None
        try:
            original = module_from_spec(self._original)
            self._original.loader.exec_module(original)
        except Exception as error:  # Whatever is wrong with the original is what the stand-in is there for.
            return None, error
        finally:
            # A compiled module enters itself there as it loads.
            sys.modules[module.__name__] = module
        return original, None


class AmendingLoader:
    """Runs `amend` on a module once its own loader has run."""

    def __init__(self, original: Any, amend: Callable[[ModuleType], None]) -> None:
        self._original = original
        self._amend = amend

    def __getattr__(self, name: str) -> Any:
        """`inspect`, tracebacks and the import system ask a loader for much else."""
        return getattr(object.__getattribute__(self, "_original"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._original.exec_module(module)
        self._amend(module)


class FallbackLoader(AmendingLoader):
    """Turns a module into its stand-in if its own loader raises."""

    def __init__(self, original: Any, entry: Entry) -> None:
        super().__init__(original, lambda module: None)
        self._entry = entry

    def exec_module(self, module: ModuleType) -> None:
        from importlib.util import module_from_spec

        name, original = module.__name__, module.__spec__
        try:
            return super().exec_module(module)
        except Exception:  # Whatever is wrong with the original is what the stand-in is there for.
            for part in [part for part in sys.modules if part.startswith(name + ".")]:
                del sys.modules[part]
        spec: Any = stand_in_spec(name, self._entry.stand_in, original=original)
        vars(module).clear()
        vars(module).update(vars(module_from_spec(spec)))
        return spec.loader.exec_module(module)


def assign_stand_in(entry: Entry, module: ModuleType) -> None:
    from importlib import import_module

    stand_in = import_module(f"fatops.dropin.stand_ins.{entry.stand_in.replace('/', '.')}")
    namespace = vars(module)
    before = {name: namespace[name] for name in stand_in.__all__ if name in namespace}
    if any(_argument_count(theirs) > _argument_count(getattr(stand_in, name)) for name, theirs in before.items()):
        return  # It is a fork, with options that the stand-in lacks.
    namespace.update({name: getattr(stand_in, name) for name in before})

    def undo() -> None:
        namespace.update(before)
        del namespace["__fatops__"]

    _record(module, undo)


def _argument_count(operator: Any) -> int:
    """Of a function, or of an autograd Function's `forward`."""
    code = getattr(getattr(operator, "forward", operator), "__code__", None)
    return code.co_argcount + code.co_kwonlyargcount if code else 0


def _record(module: ModuleType, undo: Callable[[], None]) -> None:
    vars(module)["__fatops__"] = True
    REPLACED[module.__name__] = undo
    if os.environ.get("FATOPS_LOG", "") not in ("", "0"):
        print(f"fatops: replacing {module.__name__}", file=sys.stderr)


def _forget(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]
    parent, _, leaf = module.__name__.rpartition(".")
    siblings = getattr(sys.modules.get(parent), "__dict__", {})
    if siblings.get(leaf) is module:
        del siblings[leaf]


def missing_operators(module_name: str, failure: Exception | None) -> Callable[[str], Any]:
    """A module's `__getattr__`. Importing `mmcv.ops` asserts that every operator's name is there."""
    package = module_name.rpartition(".")[0] or module_name
    if failure is None:
        reason = f"is not installed. Install {package} with its compiled operators"
    else:
        reason = f"failed to load: {failure}. Rebuild {package} for this PyTorch (`fatops doctor` gives the command)"

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")

        def refuse(*arguments: Any, **keywords: Any) -> Any:
            raise NotImplementedError(
                f"fatops does not provide {module_name}.{name}, and the original {reason}, and fatops will take this "
                f"one from there. If the program has a fallback of its own, use `fatops run --skip {package}`"
            )

        return refuse

    return find
