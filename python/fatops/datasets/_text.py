"""Points as lines of text: .xyz, .txt, .csv, .pts and the like."""

from __future__ import annotations

import array
import codecs
import csv
import math
import re
from typing import NamedTuple

import numpy as np

_COMMENT_MARKS = ("#", "//", "%")
_MISSING = {"", "na", "n/a", "#n/a", "null"}
_SUMMARIES = {"total", "sum", "mean", "average"}
_UNIT = re.compile(r"\s*[(\[][^)\]]*[)\]]")  # As in "x (m)".
_MOST_TITLE_LINES = 100
_FEWEST_ROW_NUMBERS = 10  # Fewer whole numbers in a row could well be x coordinates.
_MOST_TRANSPOSED_ROWS = 16


class _Line(NamedTuple):
    number: int
    text: str

    def refusal(self, expected: str) -> ValueError:
        return ValueError(f"line {self.number} must {expected}, got {self.text[:80]!r}")


def as_utf8(content: bytes) -> bytes:
    """Notepad's "Unicode" and PowerShell's `>` are UTF-16."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace").encode()
    return content


def is_text(content: bytes) -> bool:
    return re.search(rb"[\x00-\x08\x0e-\x19]", as_utf8(content[:4096])) is None


def read_rows(content: bytes) -> np.ndarray:
    """[n, 3], from the columns that a header calls x, y and z, or else the first three."""
    texts = as_utf8(content).decode("utf-8-sig", "replace").splitlines()
    lines = [_Line(number, text) for number, text in enumerate(texts, 1) if text.strip(' \t,;"\x1a')]
    start = next((index for index, line in enumerate(lines[:_MOST_TITLE_LINES]) if _is_row(line.text)), None)
    if start is None:
        raise ValueError("it has no line with three numbers: x, y and z")
    titles, rows = lines[:start], [line for line in lines[start:] if not _is_comment(line.text)]
    _check_titles(titles, len(rows))
    delimiter = _delimiter(rows[0].text)
    first = _fields(rows[0].text, delimiter)
    named = _named_columns(titles, first)
    if named is None and len(rows) <= _MOST_TRANSPOSED_ROWS < len(first):
        raise ValueError(f"it must have a line for each point, got {len(rows)} of {len(first)} columns")
    points = _parse(rows, delimiter, len(first), named or [0, 1, 2])
    numbered = len(points) >= _FEWEST_ROW_NUMBERS and points[0, 0] % 1 == 0 and (np.diff(points[:, 0]) == 1).all()
    if named is None and len(first) > 3 and numbered:
        raise ValueError("its first column could be x or a row number; add a first line that names x, y and z")
    return points


def _is_comment(text: str) -> bool:
    return text.lstrip().startswith(_COMMENT_MARKS)


def _is_row(text: str) -> bool:
    return not _is_comment(text) and sum(map(_is_number, _fields(text, _delimiter(text)))) >= 3


def _is_number(field: str) -> bool:
    try:
        float(field.replace(",", "."))
    except ValueError:
        return False
    return True


def _delimiter(text: str) -> str | None:
    """None stands for white space. "1,5 2,5 3,5" has decimal commas, and "1, 5, 2" has not."""
    if ";" in text:
        return ";"
    words = text.split()
    spaced = len(words) >= 3 and all(word.count(",") <= 1 and word.strip(",") == word for word in words)
    if "," in text and not spaced:
        return ","
    # Between tabs a field may be empty, or hold spaces.
    return "\t" if text.strip().count("\t") >= 2 else None


def _fields(text: str, delimiter: str | None) -> list[str]:
    if '"' not in text:
        return text.split(delimiter)
    try:
        return next(
            csv.reader([text if delimiter else text.strip()], delimiter=delimiter or " ", skipinitialspace=True)
        )
    except csv.Error as error:
        raise ValueError(str(error)) from None


def _check_titles(titles: list[_Line], rows: int) -> None:
    """Lines above the points are skipped, unless they are damaged points. A .pts file begins with their number."""
    for line in titles:
        words = line.text.replace(";", " ").replace(",", " ").split()
        if len(words) == 1 and words[0].isdecimal():
            if int(words[0]) > rows:
                raise ValueError(f"it is cut short: line {line.number} promises {words[0]} points, and {rows} follow")
        elif _is_number(words[0]):
            raise line.refusal("have three numbers")


def _named_columns(titles: list[_Line], first_row: list[str]) -> list[int] | None:
    for line in reversed(titles):
        text = _UNIT.sub("", line.text).lstrip("#/% ")
        names = [name.strip().lower() for name in _fields(text, _delimiter(text))]
        if not set("xyz") <= set(names):
            continue
        columns = [names.index(axis) for axis in "xyz"]
        # With a name for only some columns, such as "# columns: x y z", only the usual order is beyond doubt.
        if len(names) == len(first_row):
            return columns
        if columns != [columns[0], columns[0] + 1, columns[0] + 2]:
            raise line.refusal(f"name all {len(first_row)} columns")
    return None


def _parse(rows: list[_Line], delimiter: str | None, width: int, columns: list[int]) -> np.ndarray:
    values, marks = array.array("d"), set()
    for line in rows:
        fields = _fields(line.text, delimiter)
        if len(fields) != width:
            raise line.refusal(f"have {width} columns, as line {rows[0].number} has")
        if fields[0].strip().lower() in _SUMMARIES:
            raise line.refusal("be a point, not a summary of the others")
        for column in columns:
            field = fields[column]
            marks.add("," if "," in field else "." if "." in field else "")
            try:
                values.append(float(field.replace(",", ".")))
            except ValueError:
                if field.strip().lower() not in _MISSING:
                    raise line.refusal(f"have a number in column {column + 1}") from None
                values.append(math.nan)
        if marks >= {",", "."}:
            raise line.refusal("keep to one decimal mark, with no mark between thousands")
    return np.frombuffer(values).reshape(-1, 3)
