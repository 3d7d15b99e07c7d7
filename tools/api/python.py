"""The public names of the importable fatops: functions, classes, commands, drop-ins and PyTorch operators.

Each is a list: its line, then the lines of earlier forms whose callers it would still serve.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import re
from pathlib import Path
from typing import Any, Iterator, List

import torch

import fatops
from fatops import cli

Forms = List[str]

_CLASS_INTERNALS = ("__new__", "__repr__", "__getnewargs__", "__annotate_func__")


def entries() -> Iterator[Forms]:
    for module in _public_modules():
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
            yield from _describe(f"python {module.__name__}.{name}", getattr(module, name))
    yield from _command_line("command fatops", cli.make_parser(list(cli.COMMANDS)))
    for name in fatops.dropin.served():
        yield [f"drop-in {name}"]
    # Exported models hold these schemas.
    importlib.import_module("fatops._backends.pytorch")
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("fatops::"):
            yield [f"torch {schema}"]


def _public_modules() -> Iterator[Any]:
    """Those with `__all__`, and the references. A stand-in's names are the original's, which its own tests hold."""
    package = Path(fatops.__file__).parent
    for path in sorted(package.rglob("*.py")):
        parts = [part for part in path.relative_to(package.parent).with_suffix("").parts if part != "__init__"]
        if "stand_ins" in parts or any(part.startswith("_") for part in parts):
            continue
        if "reference" in parts or "\n__all__ = " in path.read_text(encoding="utf-8"):
            yield importlib.import_module(".".join(parts))


def _describe(name: str, value: Any) -> Iterator[Forms]:
    if inspect.isclass(value):
        yield from _describe_class(name, value)
    else:
        yield _describe_member(name, value)


def _describe_member(name: str, value: Any) -> Forms:
    return _signature_forms(name, value) if inspect.isfunction(value) else [name]


def _describe_class(name: str, kind: type) -> Iterator[Forms]:
    """What it inherits from the package's own classes counts as its own, so members may move between them."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "fatops"]
    yield [f"{name}: {next(base for base in kind.__mro__ if base not in ours).__name__}"]
    fields = getattr(kind, "_fields", ())
    for position, field in enumerate(fields):
        yield [f"{name}.{field} [field {position}]"]
    for member in {member for base in ours for member in vars(base)} - {*fields, *_CLASS_INTERNALS}:
        value = getattr(kind, member, None)
        value = getattr(value, "__func__", value)
        if not member.startswith("_") or (member.endswith("__") and inspect.isfunction(value)):
            yield _describe_member(f"{name}.{member}", value)


def _signature_forms(name: str, function: Any) -> Forms:
    """Optional parameters may be added at the end. Annotations are left out: they change no call."""
    parameters = [item.replace(annotation=item.empty) for item in inspect.signature(function).parameters.values()]
    forms = []
    while True:
        forms.append(re.sub(r" at 0x\w+", "", f"{name}{inspect.Signature(parameters)}"))
        if not parameters or parameters.pop().default is inspect.Parameter.empty:
            return forms


def _command_line(name: str, parser: argparse.ArgumentParser) -> Iterator[Forms]:
    yield [name]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, its_parser in action.choices.items():
                yield from _command_line(f"{name} {command}", its_parser)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings or [action.dest.upper()]:
                yield [f"{name} {flag}"]
