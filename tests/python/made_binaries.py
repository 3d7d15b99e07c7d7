"""Fatbins, ELF and Windows binaries and archives written byte by byte, for tests that need no compiler."""

import struct
import uuid

KERNEL = b".version 8.8\n.visible .entry scale() {}\n"
NO_KERNEL = b".version 8.8\n"
LZ4, ZSTD = 0x2000, 0x8000


def entry(image, code=KERNEL, ptx_version=88, flags=0, unpacked_size=0):
    """Machine code that is no cubin counts as having kernels."""
    kind, _, arch = image.partition("_")
    flags |= {"a": 0x100000, "f": 0x200000}.get(arch[-1], 0)
    header = bytearray(64)
    struct.pack_into("<HHIQI", header, 0, 1 if kind == "compute" else 2, 0x101, len(header), len(code), len(code))
    struct.pack_into("<HHI", header, 24, ptx_version % 10, ptx_version // 10, int(arch.rstrip("af")))
    struct.pack_into("<QQQ", header, 40, flags, 0, unpacked_size)
    return bytes(header) + code


def fatbin(*images, **options):
    body = b"".join(entry(image, **options) for image in images)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def elf(sections, machine=62):
    names = b"\0" + b"".join(name.encode() + b"\0" for name in [*sections, ".shstrtab"])
    body, table = b"", bytes(64)
    for name, contents in {**sections, ".shstrtab": names}.items():
        start = names.index(b"\0" + name.encode() + b"\0") + 1
        table += struct.pack("<IIQQQQ24x", start, 1, 0, 0, 64 + len(body), len(contents))
        body += contents
    count = len(table) // 64
    fields = (3, machine, 1, 0, 0, 64 + len(body), 0, 64, 0, 0, 64, count, count - 1)
    return b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + struct.pack("<HHIQQQIHHHHHH", *fields) + body + table


def library(*fatbins, needs=()):
    strings = b"\0" + b"".join(name.encode() + b"\0" for name in needs)
    dynamic = b"".join(struct.pack("<qQ", 1, strings.index(name.encode())) for name in needs)
    return elf({".nv_fatbin": bytes(8).join(fatbins), ".dynstr": strings, ".dynamic": dynamic})


def dll(sections, image_base=0x180000000):
    """As Microsoft's linker writes it, with names cut to 8 bytes. Section i is at the address 4096 (i + 1)."""
    optional = struct.pack("<H22xQ208x", 0x20B, image_base)
    head = b"MZ".ljust(60, b"\0") + struct.pack("<I4sHH12xHH", 64, b"PE", 0x8664, len(sections), len(optional), 0x2022)
    table, body = b"", b""
    for index, (name, contents) in enumerate(sections.items(), 1):
        stored = contents + b"\xcc" * (-len(contents) % 512)
        table += struct.pack("<8sIIII16x", name.encode(), len(contents), 4096 * index, len(stored), 1024 + len(body))
        body += stored
    return (head + optional + table).ljust(1024, b"\0") + body


def coff_object(name, contents, big=False):
    """One section, whose name is in the string table after one symbol."""
    start = (56 if big else 20) + 40
    if big:
        class_id = uuid.UUID("d1baa1c7-baee-4ba9-af20-faf66aa4dcb8").bytes_le
        head = struct.pack("<HHHH4x16s16xIII", 0, 0xFFFF, 2, 0x8664, class_id, 1, start + len(contents), 1)
    else:
        head = struct.pack("<HH4xIIHH", 0x8664, 1, start + len(contents), 1, 0, 0)
    section = struct.pack("<8s8xII16x", b"/4", len(contents), start)
    strings = struct.pack("<I", len(name) + 5) + name.encode() + b"\0"
    return head + section + contents + bytes(20 if big else 18) + strings


def archive(*members):
    def member(contents):
        return f"{'member.o/':48}{len(contents):<10}`\n".encode() + contents + b"\n" * (len(contents) % 2)

    return b"!<arch>\n" + b"".join(map(member, members))
