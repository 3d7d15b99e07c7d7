"""The `fatops` command.

A command `name` is a module here with `configure(parser)` and `run(arguments) -> exit status`. Only the one that is
asked for is imported.
"""

from __future__ import annotations

import argparse
import importlib
import io
import signal
import sys
from pathlib import Path
from typing import Any, Sequence

import fatops

COMMANDS = {
    "demo": "run every operator on real data, check it, and draw what it did",
    "doctor": "check the driver, GPUs, PyTorch and extensions, and say how to fix each problem",
    "inspect": "list the kernel images (compiled GPU code) in any binary, and say whether it runs on a GPU",
    "bench": "time the operators or whole models, beside PyTorch and any original or peer that is installed",
    "run": "run unedited code with the drop-ins on, child processes included",
    "enable": "turn the drop-ins on for this whole Python environment",
    "disable": "turn them off again",
}


class CommandError(Exception):
    """A mistake of the user's, or something missing from the machine. It is printed without a traceback."""


class _PrintPath(argparse.Action):
    """Like argparse's "version" action, which would wrap a long path."""

    def __call__(self, parser: argparse.ArgumentParser, *unused: Any, **unused_keywords: Any) -> None:
        print(Path(fatops.__file__).resolve().parent / self.const)
        parser.exit()


def make_parser(configured: Sequence[str]) -> argparse.ArgumentParser:
    """The parser of every command, with the arguments of the `configured` ones."""
    parser = argparse.ArgumentParser(prog="fatops", description="Fast operators for any NVIDIA GPU, or none.")
    parser.add_argument("--version", action="version", version=f"fatops {fatops.__version__}")
    for flag, path, what in (
        ("--cmake-dir", "cmake/fatops", "the folder for fatops_DIR, where CMake finds the C and C++ library"),
        ("--pkgconfig-dir", "pkgconfig", "the folder for PKG_CONFIG_PATH, where pkg-config finds it"),
        ("--library", f"libfatops.so.{fatops.__version__.rpartition('.')[0]}", "its file, for ctypes or dlopen"),
        ("--torch-library", "libfatops_torch.so", "the file that registers the operators with libtorch"),
    ):
        parser.add_argument(flag, action=_PrintPath, nargs=0, const=path, help=f"print {what}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in configured:
            importlib.import_module(f"fatops.cli.{name}").configure(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """With no `argv` this is the program, and takes over its signals."""
    if argv is None:
        _end_on_signals()
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = make_parser(words[:1]).parse_args(words)
    if argv is None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' names may not fit the locale.
    try:
        return importlib.import_module(f"fatops.cli.{arguments.command}").run(arguments)
    except CommandError as error:
        print(f"fatops {arguments.command}: {error}", file=sys.stderr)
        return 2


def _end_on_signals() -> None:
    """Ctrl-C and a closed pipe end the process at once and in silence, as they do other commands.

    A KeyboardInterrupt would wait for native code, can be swallowed or turned into an ImportError by a library, and
    would not stop a shell's loop. `fatops._children` and `fatops._files` leave nothing that needs cleaning up.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job goes on ignoring it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
