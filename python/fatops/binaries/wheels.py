"""The binaries inside a wheel."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import zipfile
import zlib
from typing import IO, Iterator

from fatops.binaries.contents import MAGIC_BYTES, Binary, UnreadableError, may_hold_gpu_code, read_member

MAX_MEMBERS = 100_000
MAX_UNPACKED_BYTES = 16 << 30
MAX_RATIO = 100
ANY_RATIO_BELOW_BYTES = 256 << 20

# A .conda file is a zip file too, with all its files in pkg-*.tar.zst. Wheels deep in a wheel are only its data.
_INNER_PACKAGE = re.compile(r"pkg-.*\.tar\.zst|([^/]*/)?[^/]*\.whl")

# All that `zipfile` raises for a damaged or encrypted archive.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


def is_wheel(start: bytes) -> bool:
    return start.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def read_wheel(path: str, file: IO[bytes]) -> Iterator[Binary]:
    """Each member that is a binary. A package among the members is refused, and any other archive stays closed."""
    try:
        wheel = zipfile.ZipFile(file)
    except _DAMAGE as error:
        raise UnreadableError(f"the wheel is cut short or corrupt: {error}") from None
    _check_limits(wheel.infolist(), os.fstat(file.fileno()).st_size)
    for member in wheel.infolist():
        name = f"{path}/{member.filename}"
        try:
            yield from _read_member(name, wheel, member)
        except UnreadableError as error:
            yield Binary(name, error=str(error))
        except _DAMAGE as error:
            yield Binary(name, error=f"it cannot be unpacked: {error}")


def _check_limits(members: list[zipfile.ZipInfo], packed_bytes: int) -> None:
    """The declared sizes can be trusted, since `zipfile` stops inflating a member there."""
    if len(members) > MAX_MEMBERS:
        raise UnreadableError(f"a wheel may have at most {MAX_MEMBERS:,} members, got {len(members):,}")
    limit = min(MAX_UNPACKED_BYTES, max(ANY_RATIO_BELOW_BYTES, MAX_RATIO * packed_bytes))
    unpacked = sum(member.file_size for member in members)
    if unpacked > limit:
        raise UnreadableError(f"a wheel of this size may unpack to at most {limit:,} bytes, got {unpacked:,}")
    for member in members:
        # `zipfile` expands the other methods' blocks whole, whatever was declared.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableError(f"a wheel's members must be stored or deflated, got method {member.compress_type}")


def _read_member(name: str, wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[Binary]:
    if _INNER_PACKAGE.fullmatch(member.filename):
        raise UnreadableError("it is a package inside an archive: unpack it, and inspect that")
    with wheel.open(member) as packed:
        start = packed.read(MAGIC_BYTES)
        if not may_hold_gpu_code(start):
            return
        with tempfile.TemporaryFile() as unpacked:
            unpacked.write(start)
            shutil.copyfileobj(packed, unpacked)
            unpacked.flush()
            yield read_member(name, unpacked)
