"""What the docs show of the importable fatops: functions, classes, commands, drop-ins and described operators.

Each is a list: its line, then the lines of earlier forms whose callers it would still serve.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import re
from pathlib import Path
from typing import Any, Iterator, List

from docs import Docs

import fatops
from fatops import cli
from fatops._backends.description import DEFINITIONS, Attribute, Definition, Operand

Forms = List[str]

_CLASS_INTERNALS = (
    "__new__",
    "__repr__",
    "__getnewargs__",
    "__getstate__",
    "__setstate__",
    "__reduce__",
    "__annotate_func__",
)
# Like the special methods, these come with their class: they are how a layer or a Function is called.
_UNNAMED = ("forward", "apply")


def entries(docs: Docs) -> Iterator[Forms]:
    for module in _public_modules():
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
            if docs.show(module.__name__.rpartition(".")[2], name):
                yield from _describe(f"python {module.__name__}.{name}", getattr(module, name), docs)
    yield from _command_line("command fatops", cli.make_parser(list(cli.COMMANDS)), docs)
    for name in fatops.dropin.served():
        yield [f"drop-in {name}"]
    for op in DEFINITIONS.values():
        yield [_description(op)]


def _description(op: Definition) -> str:
    """C callers and exported models pass these arguments by position."""

    def operand(item: Operand) -> str:
        return f"{item.name}: {item.kind}{'?' * item.is_optional}"

    def attribute(item: Attribute) -> str:
        length = "" if item.length == 1 else f"[{item.length or ''}]"
        default = "" if item.default is None or item.choices else f" = {item.default:g}"
        return f"{item.name}: {'|'.join(item.choices) or item.type}{length}{default}"

    arguments = ", ".join([*map(operand, op.inputs), *map(attribute, op.attributes)])
    return f"operator {op.name}({arguments}) -> {', '.join(map(operand, op.outputs))}"


def _public_modules() -> Iterator[Any]:
    """Those with `__all__`, and the references. A stand-in's names are the original's, which its own tests hold."""
    package = Path(fatops.__file__).parent
    for path in sorted(package.rglob("*.py")):
        parts = [part for part in path.relative_to(package.parent).with_suffix("").parts if part != "__init__"]
        if "stand_ins" in parts or any(part.startswith("_") for part in parts):
            continue
        if "reference" in parts or "\n__all__ = " in path.read_text(encoding="utf-8"):
            yield importlib.import_module(".".join(parts))


def _describe(name: str, value: Any, docs: Docs) -> Iterator[Forms]:
    if inspect.isclass(value):
        yield from _describe_class(name, value, docs)
    else:
        yield _describe_member(name, value)


def _describe_member(name: str, value: Any) -> Forms:
    return _signature_forms(name, value) if inspect.isfunction(value) else [name]


def _describe_class(name: str, kind: type, docs: Docs) -> Iterator[Forms]:
    """What it inherits from the package's own classes counts as its own, so members may move between them."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "fatops"]
    yield [f"{name}: {next(base for base in kind.__mro__ if base not in ours).__name__}"]
    fields = getattr(kind, "_fields", ())
    for position, field in enumerate(fields):
        yield [f"{name}.{field} [field {position}]"]
    for member in {member for base in ours for member in vars(base)} - {*fields, *_CLASS_INTERNALS}:
        value = getattr(kind, member, None)
        value = getattr(value, "__func__", value)
        is_implied = (member in _UNNAMED or member.endswith("__")) and inspect.isfunction(value)
        if is_implied or (not member.startswith("_") and docs.show(kind.__name__, member)):
            yield _describe_member(f"{name}.{member}", value)


def _signature_forms(name: str, function: Any) -> Forms:
    """Optional parameters may be added at the end. Annotations are left out: they change no call."""
    parameters = [item.replace(annotation=item.empty) for item in inspect.signature(function).parameters.values()]
    forms = []
    while True:
        forms.append(re.sub(r" at 0x\w+", "", f"{name}{inspect.Signature(parameters)}"))
        if not parameters or parameters.pop().default is inspect.Parameter.empty:
            return forms


def _command_line(name: str, parser: argparse.ArgumentParser, docs: Docs) -> Iterator[Forms]:
    yield [name]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, its_parser in action.choices.items():
                yield from _command_line(f"{name} {command}", its_parser, docs)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings or [action.dest.upper()]:
                if not action.option_strings or docs.show(flag):
                    yield [f"{name} {flag}"]
