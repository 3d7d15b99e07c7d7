"""The vertices of PLY files, ASCII or binary."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from fatops.datasets._text import as_utf8

_START = re.compile(rb"(\xef\xbb\xbf)?\s*ply\s", re.IGNORECASE)
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_OLD_TYPE_NAMES = {
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "float": "float32",
    "double": "float64",
}
# How Microsoft's C libraries print what is not finite: 1.#QNAN, -1.#IND00, 1.#INF and -nan(ind).
_NOT_FINITE = re.compile(rb"1[.,]#[A-Z]+[\de+]*|nan\(\w*\)")
_MANY_LINE_FEEDS = 3  # By chance, that many would all follow a CR in one file of 16 million.
_DECIMAL_COMMA = re.compile(rb"(?<=\d),(?=\d)")
_TYPES = {*_OLD_TYPE_NAMES.values(), "int64", "uint64"}


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None
    """Set for a list, whose items are `dtype`."""


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


def is_ply(content: bytes) -> bool:
    return _START.match(as_utf8(content[:256])) is not None


def read_vertices(content: bytes) -> np.ndarray:
    """[n, 3]. A ValueError gives the cause of a refusal."""
    content = as_utf8(content)
    # Binary data may begin with a line feed's byte, so the header's last line is taken to end as its first does.
    newline = rb"\r" if re.match(rb"[^\r\n]*\r[^\r\n]", content) else rb"\r*\n"
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(" + newline + rb"|\Z)", content)
    if end is None:
        raise ValueError("its PLY header has no end_header line")
    byte_order, elements = _parse_header(content[: end.start()])
    names = [element.name for element in elements]
    if "vertex" not in names:
        raise ValueError("its PLY header has no vertex element")
    *earlier, vertices = elements[: names.index("vertex") + 1]
    fields = [field.name for field in vertices.properties]
    if not set("xyz") <= set(fields):
        raise ValueError(f"its vertices must have the properties x, y and z, got {fields}")
    if any(field.length_dtype is not None for field in vertices.properties):
        raise ValueError("its vertices have a list property, which is not supported")
    columns = [fields.index(axis) for axis in "xyz"]
    body = content[end.end() :]
    if byte_order:
        if end[0].endswith(b"\r\n") and _MANY_LINE_FEEDS <= body.count(b"\n") == body.count(b"\r\n"):
            raise ValueError("its binary data was written in text mode, which put a CR before each LF; save it again")
        return _binary_vertices(body, earlier, vertices, columns)
    return _ascii_vertices(body, earlier, vertices, columns)


def _parse_header(header: bytes) -> tuple[str, list[_Element]]:
    byte_order = None
    elements: list[_Element] = []
    for line in header.strip().splitlines()[1:]:
        text = line.decode("utf-8", "replace")
        keyword, *words = text.lower().split() or ["comment"]
        if keyword == "format" and words and words[0] in _BYTE_ORDERS:
            byte_order = _BYTE_ORDERS[words[0]]
        elif keyword == "element" and len(words) == 2 and words[1].isdecimal():
            elements.append(_Element(words[0], int(words[1]), []))
        elif keyword == "property" and elements and len(words) >= (4 if words[:1] == ["list"] else 2):
            length_dtype = _dtype(words[1], byte_order) if words[0] == "list" else None
            kind, *name = words if length_dtype is None else words[2:]
            elements[-1].properties.append(_Property(" ".join(name), _dtype(kind, byte_order), length_dtype))
        elif keyword in ("format", "element", "property"):
            raise ValueError(f"its PLY header has the malformed line {text[:80]!r}")
    if byte_order is None:
        raise ValueError("its PLY header has no format line")
    return byte_order, elements


def _dtype(name: str, byte_order: str | None) -> np.dtype:
    name = _OLD_TYPE_NAMES.get(name, name)
    if name not in _TYPES:
        raise ValueError(f"its PLY header has the unknown type {name!r}")
    return np.dtype(name).newbyteorder(">" if byte_order == ">" else "<")


def _ascii_vertices(body: bytes, earlier: list[_Element], vertices: _Element, columns: list[int]) -> np.ndarray:
    first = sum(element.rows for element in earlier)
    lines = [line for line in body.splitlines() if line.strip()][first : first + vertices.rows]
    _expect_all(vertices, len(lines))
    text = _NOT_FINITE.sub(b"nan", b"\n".join(lines))
    # Spaces part the values, so a comma is the decimal mark of the writer's locale, unless a full stop already is.
    rows = (text if b"." in text else _DECIMAL_COMMA.sub(b".", text)).splitlines()
    # A row of another length is damaged, or is a face in the place of a missing vertex.
    width = max(len(vertices.properties), len(rows[0].split()) if rows else 0)
    points = np.empty((len(rows), 3))
    for index, row in enumerate(rows):
        words = row.split()
        try:
            if len(words) != width:
                raise ValueError
            points[index] = [float(words[column]) for column in columns]
        except ValueError:
            shown = lines[index][:80].decode("utf-8", "replace")
            raise ValueError(f"vertex {index} must be {width} numbers, got {shown!r}") from None
    return points


def _binary_vertices(body: bytes, earlier: list[_Element], vertices: _Element, columns: list[int]) -> np.ndarray:
    start = 0
    for element in earlier:
        start = _skip(body, start, element)
    record = np.dtype([(f"f{index}", field.dtype) for index, field in enumerate(vertices.properties)])
    _expect_all(vertices, max(len(body) - start, 0) // record.itemsize)
    records = np.frombuffer(body, record, vertices.rows, start)
    return np.stack([records[f"f{column}"] for column in columns], axis=1)


def _skip(body: bytes, position: int, element: _Element) -> int:
    """Where the binary data after `element` begins."""
    if all(field.length_dtype is None for field in element.properties):
        return position + element.rows * sum(field.dtype.itemsize for field in element.properties)
    for _ in range(element.rows):
        for field in element.properties:
            length = 1
            if field.length_dtype is not None:
                if position + field.length_dtype.itemsize > len(body):
                    raise ValueError(f"it is cut short in its {element.name} element")
                length = max(int(np.frombuffer(body, field.length_dtype, 1, position)[0]), 0)
                position += field.length_dtype.itemsize
            position += length * field.dtype.itemsize
    return position


def _expect_all(vertices: _Element, present: int) -> None:
    if present < vertices.rows:
        raise ValueError(f"it is cut short: the header promises {vertices.rows} vertices, and {present} follow")
