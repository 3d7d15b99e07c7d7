"""`fatops run`: becomes the user's program, with the drop-ins on."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys

from fatops import dropin
from fatops.cli import CommandError

_USAGE = """\
fatops run SCRIPT [ARGUMENT ...]
       fatops run -m MODULE [ARGUMENT ...]
       fatops run PROGRAM [ARGUMENT ...]    such as torchrun, pytest or a shell script
       fatops run --list                    list the modules that the drop-ins replace

Options, which come before the script and may be repeated:
  --skip NAME          leave this name, or the names in this package, to the original
  --alias NAME=DROPIN  replace NAME with that drop-in, whatever the original is"""


def configure(parser: argparse.ArgumentParser) -> None:
    # With no option prefix that a command line can hold, argparse leaves all of the program's arguments alone.
    parser.prefix_chars = "\0"
    parser.usage = _USAGE
    parser.add_argument("words", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> int:
    options, words = _split_options(arguments.words)
    if words[:1] in (["-h"], ["--help"]):
        print(f"usage: {_USAGE}\n\nRuns unedited code with the drop-ins on, child processes included.")
        return 0
    if words == ["--list"]:
        width = max(map(len, dropin.served()))
        for name, users in dropin.served().items():
            print(f"{name:{width}}  {users}")
        return 0
    if words in ([], ["-m"]):
        raise CommandError(f"expected something to run\nusage: {_USAGE}")
    command = _command(words)
    pairs = (alias.partition("=") for alias in options["--alias"])
    try:
        dropin.enable(options["--skip"], {name: served for name, _, served in pairs})
    except ValueError as error:
        raise CommandError(str(error)) from None
    # Python ignores SIGPIPE, and a shell script would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        # No parent stays behind, so signals, the terminal and the exit status are the program's own.
        os.execv(command[0], command)
    except OSError as error:
        raise CommandError(f"cannot run {words[0]}: {error.strerror}") from None


def _split_options(words: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    options: dict[str, list[str]] = {"--skip": [], "--alias": []}
    while words and words[0].partition("=")[0] in options:
        option, *rest = *words[0].split("=", 1), *words[1:]
        if not rest:
            raise CommandError(f"expected a name after {option}\nusage: {_USAGE}")
        options[option].append(rest[0])
        words = rest[1:]
    return options, words[1:] if words[:1] == ["--"] else words


def _command(words: list[str]) -> list[str]:
    target = words[0]
    if target.startswith("-"):
        if target not in ("-m", "-c"):
            raise CommandError(f"expected a script, a program or -m MODULE, got {target}\nusage: {_USAGE}")
        return [sys.executable, *words]
    if os.path.isfile(target):
        if os.access(target, os.X_OK) and not target.endswith(".py") and _names_its_interpreter(target):
            return words
        return [shutil.which("bash") or "/bin/sh", *words] if target.endswith(".sh") else [sys.executable, *words]
    if os.path.isfile(os.path.join(target, "__main__.py")):
        return [sys.executable, *words]
    # This environment's torchrun is the one that has fatops, even if the environment was never activated.
    program = shutil.which(target, path=os.path.dirname(sys.executable)) or shutil.which(target)
    if program is None:
        raise CommandError(f"{target} is neither a file nor a program on the PATH")
    return [program, *words[1:]]


def _names_its_interpreter(file: str) -> bool:
    """Whether the kernel can run it. Some file systems call every file executable."""
    with open(file, "rb") as stream:
        return stream.read(4).startswith((b"#!", b"\x7fELF"))
