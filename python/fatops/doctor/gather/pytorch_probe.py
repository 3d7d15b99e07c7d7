"""The child process of `pytorch.py`. It writes each answer at once, so that a later crash loses none."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

_LOAD_SECONDS = 20


def say(**facts: Any) -> None:
    with open(int(sys.argv[1]), "a", closefd=False) as answers:
        print(json.dumps(facts), file=answers)


def load(library: str, others: list[str]) -> None:
    """As its package would, this first loads any library that it needs from among `others` in or below its folder."""
    try:
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    except OSError as error:
        folder = os.path.dirname(library) + os.sep
        missing = str(error).partition(": cannot open")[0]
        own = next((path for path in others if path.startswith(folder) and os.path.basename(path) == missing), None)
        if own is None:
            raise
        rest = [path for path in others if path != own]
        load(own, rest)
        load(library, rest)


def load_error(library: str, others: list[str]) -> str | None:
    """Each in a fork of its own: two extensions may clash, and one may crash."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.alarm(_LOAD_SECONDS)
            load(library, others)
        except OSError as error:
            os.write(writer, os.fsencode(str(error)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, errors="replace") as pipe:
        message = pipe.read()
    _, status = os.waitpid(child, 0)
    if os.WIFSIGNALED(status):
        return f"{library}: loading it killed Python with signal {os.WTERMSIG(status)}"
    return message or None


def known_archs() -> list[str]:
    from torch.utils import cpp_extension

    def accepts(arch: str) -> bool:
        os.environ["TORCH_CUDA_ARCH_LIST"] = arch
        try:
            return bool(cpp_extension._get_cuda_arch_flags())
        except ValueError:
            return False

    archs = (f"{number // 10}.{number % 10}{suffix}" for number in range(30, 200) for suffix in ("", "a", "f"))
    return list(filter(accepts, archs))


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    spec = importlib.util.find_spec("torch")
    if spec is None:
        say(absent=True)
        return
    # So that the remedy for a PyTorch that does not import can keep its release.
    with contextlib.suppress(OSError):
        source = Path(spec.origin).with_name("version.py").read_text(errors="replace") if spec.origin else ""
        version = re.search(r"""__version__ = ['"]([\w.+]+)""", source)
        say(installed=version and version[1])
    try:
        import torch

        # `torch.cuda.get_arch_list` is empty without a working GPU.
        images = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
        say(version=str(torch.__version__), cuda=torch.version.cuda, images=images.split())
    except Exception as error:
        say(error=f"{type(error).__name__}: {error}")
        return
    say(load_errors={library: load_error(library, request["libraries"]) for library in request["libraries"]})
    say(known_archs=known_archs())


if __name__ == "__main__":
    main()
