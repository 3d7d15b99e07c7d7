"""What one binary holds."""

from __future__ import annotations

import collections
import contextlib
import mmap
import os
import stat
from dataclasses import dataclass
from typing import IO, Any, Callable, Iterable, Iterator

from fatops import _native
from fatops.binaries.cuda_releases import Version, release_of_ptx

MAGIC_BYTES = 8
_FATBIN = b"\x50\xed\x55\xba"
_MAGICS = (b"\x7fELF\x02\x01", b"!<arch>\n", _FATBIN)
# COFF objects, whose first bytes data may have by chance, and formats that are not read: other ELF, Mach-O and LLVM.
_OTHER_MAGICS = (
    *(b"\x64\x86", b"\x64\xaa", b"\x4c\x01", b"\0\0\xff\xff"),
    *(b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"BC\xc0\xde"),
)


class UnreadableError(Exception):
    """The message gives the cause, and leaves naming the file to the caller."""


@dataclass(frozen=True)
class Fatbins:
    """Translation units that have the same images. The driver loads one image of each."""

    images: tuple[str, ...]
    ptx_release: Version | None = None
    """The CUDA release that the driver must know to compile their PTX."""
    count: int = 1


@dataclass(frozen=True)
class Binary:
    path: str
    fatbins: tuple[Fatbins, ...] = ()
    """Those that have kernels, the commonest first."""
    without_kernels: tuple[Fatbins, ...] = ()
    """Such as the one that linking with nvcc adds."""
    error: str | None = None
    """Why it could not be read."""


def kind_of(image: str) -> str:
    return "ptx" if image.startswith("compute_") else "sass"


def arch_of(image: str) -> int:
    return int(image.partition("_")[2].rstrip("af"))


def in_order(images: Iterable[str]) -> tuple[str, ...]:
    """Without repeats, machine code first, and from old to new."""
    return tuple(sorted(set(images), key=lambda image: (kind_of(image) == "ptx", arch_of(image), image)))


def images_in(fatbins: Iterable[Fatbins]) -> tuple[str, ...]:
    return in_order(image for group in fatbins for image in group.images)


def may_hold_gpu_code(start: bytes) -> bool:
    return _is_readable_format(start) or start.startswith(_OTHER_MAGICS)


def read_member(path: str, file: IO[bytes]) -> Binary:
    """For a file of a collection. One in a doubtful format is read, or refused, only if a fatbin occurs in it."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        matters = _is_readable_format(mapped[:MAGIC_BYTES]) or mapped.find(_FATBIN + b"\x01\x00\x10\x00") >= 0
    return read_binary(path, file) if matters else Binary(path)


def _is_readable_format(start: bytes) -> bool:
    """Text too may begin with the two letters of a Windows binary."""
    return start.startswith(_MAGICS) or (start.startswith(b"MZ") and b"\0" in start)


@contextlib.contextmanager
def opened(path: str) -> Iterator[IO[bytes]]:
    """Refuses pipes and devices, on which reading might never end."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UnreadableError("expected a regular file, got a pipe, a socket or a device")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise UnreadableError(error.strerror or str(error)) from None


def read_binary(path: str, file: IO[bytes]) -> Binary:
    groups: dict[bool, list[Fatbins]] = {True: [], False: []}
    found = collections.Counter((tuple(images), *rest) for images, *rest in _parse(_native.fatbins, file))
    for (images, ptx_version, has_kernels), count in found.most_common():
        groups[has_kernels].append(Fatbins(images, release_of_ptx(ptx_version) if ptx_version else None, count))
    return Binary(path, tuple(groups[True]), tuple(groups[False]))


def needed_libraries(file: IO[bytes]) -> list[str]:
    return [os.fsdecode(name) for name in _parse(_native.needed_libraries, file)]


def _parse(reader: Callable[[Any], list[Any]], file: IO[bytes]) -> list[Any]:
    """Through a mapping, so that only the pages with headers are read."""
    try:
        if os.fstat(file.fileno()).st_size == 0:
            return reader(b"")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return reader(mapped)
    except ValueError as error:
        # The library's messages start with its function's name.
        raise UnreadableError(str(error).split(": ", 1)[-1]) from None
