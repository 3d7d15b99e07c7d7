"""The files that commands write."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import threading
import uuid
from pathlib import Path
from typing import Iterator, Mapping


def write_whole(contents: Mapping[Path, bytes]) -> None:
    """Writes each file beside its destination, and renames them once all are complete, so a failure changes none.

    Links are followed, and permissions are kept. Ctrl-C takes effect afterwards. An OSError names the destination.
    """
    staged: dict[Path, Path] = {}
    with _interrupt_deferred():
        try:
            for path, content in contents.items():
                check_writable(path)
                if _is_stream(path):
                    with open(path, "ab") as stream:
                        stream.write(content)
                else:
                    staged[path] = _destination(path).with_name(f".fatops-{uuid.uuid4().hex}.tmp")
                    _stage(staged[path], content, path)
            for path, temporary in staged.items():
                temporary.replace(_destination(path))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            for temporary in staged.values():
                with contextlib.suppress(OSError):
                    temporary.unlink()


def check_writable(path: Path) -> None:
    """Raises the OSError that `write_whole` would, where that can be known beforehand."""
    folder = _destination(path).parent
    # Renaming takes only the folder's permission, but a file that was made read-only is meant to stay.
    needed = ([path] if path.exists() else []) + ([] if _is_stream(path) else [folder])
    for code, fails in (
        (errno.EISDIR, path.is_dir()),
        (errno.ENOENT, not folder.is_dir()),
        (errno.EACCES, not all(os.access(each, os.W_OK) for each in needed)),
    ):
        if fails:
            raise OSError(code, os.strerror(code), str(path))


def same_file(first: str | os.PathLike, second: str | os.PathLike) -> bool:
    """Whatever the spelling, through any link, and whether or not the file exists yet."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def _destination(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    """A pipe, a device, or a descriptor such as /dev/stdout, which stays one when the shell points it at a file."""
    folder = _destination(path.parent)
    return path.exists() and (not path.is_file() or folder == Path("/dev") or folder.match("/proc/*/fd"))


def _stage(temporary: Path, content: bytes, replaced: Path) -> None:
    with open(temporary, "xb") as file:
        if replaced.exists():
            shutil.copymode(replaced, temporary)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # A network file system may report a full disk only now.


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Only the first is, so that a second still ends a write that hangs."""
    usual = signal.getsignal(signal.SIGINT)
    if usual is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    came = []

    def defer(number: int, frame: object) -> None:
        came.append(number)
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if came:
            os.kill(os.getpid(), signal.SIGINT)
