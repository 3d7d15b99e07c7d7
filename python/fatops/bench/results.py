"""Result files, in Google Benchmark's JSON layout.

A row is named CASE/PASS/IMPLEMENTATION. Its `real_time` is the device's time per call and its `cpu_time` the eager wall
time; bench/README.md lists the other keys.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Dict, Iterable, NamedTuple, Sequence

from fatops._files import write_whole

FORMAT_VERSION = 1
OURS = "fatops"
PLAIN = "pytorch"
ORIGINAL = "original"
# The faster ways to run a whole model on fatops, each of which takes a change to the program.
PATCHED, RECORDED, GRAPH = "fatops_patched", "fatops_recorded", "fatops_graph"
NETWORK = "network"
"""What the case of a whole model has in place of an operator's name."""

Row = Dict[str, Any]

# What tables and pages read from a file. A float stands for any finite number that is not negative.
_CONTEXT_KEYS: dict[str, type] = {
    **dict.fromkeys(("date", "device", "device_name", "fatops_version", "torch_version", "python_version"), str),
    "threads": float,
    "copy_bytes_per_second": float,
    "images": dict,
    "flop_per_second": dict,
}
_OUR_KEYS: dict[str, type] = {"cpu_time": float, "spread": float, "floor_time": float, "cache": str}
_NETWORK_KEYS: dict[str, type] = {"cpu_time": float, "spread": float, "method": str}
_KIND_NAMES = {float: "a number from 0 up", str: "a string", dict: "an object", list: "a list"}


class Run(NamedTuple):
    context: dict[str, Any]
    rows: list[Row]

    @property
    def has_networks(self) -> bool:
        """Whether it timed whole models, and not operators."""
        return bool(self.context.get("networks"))


class Line(NamedTuple):
    """One pass of one case, with a row for each implementation."""

    case: str
    pass_name: str
    rows: dict[str, Row]

    @property
    def operator(self) -> str:
        return self.case.split("/")[0]

    @property
    def group(self) -> str:
        """The operator, with the point cloud if there is one."""
        return self.case.rsplit("/", 2)[0]

    @property
    def label(self) -> str:
        """What tells the case from the others of its group."""
        return " ".join(self.case.rsplit("/", 2)[1:])

    def time(self, implementation: str) -> float | None:
        """The device's time for an operator, and the wall time for a whole model."""
        row = self.rows.get(implementation)
        return row["cpu_time" if self.operator == NETWORK else "real_time"] if row and not trouble(row) else None

    def fastest(self, names: Iterable[str]) -> str:
        """Which of those implementations is, or "" if none has a time."""
        return min(filter(self.time, names), key=lambda name: self.time(name) or 0, default="")

    def best_peer(self) -> str:
        """The fastest implementation that is neither fatops nor the original. PyTorch's own functions count."""
        return self.fastest(name for name in self.rows if name != ORIGINAL and not is_ours(name))

    def rival(self) -> str:
        """The faster of the original and the best peer."""
        return self.fastest(name for name in self.rows if not is_ours(name))

    def speedup(self, over: str = PLAIN, of: str = OURS) -> float | None:
        ours, theirs = self.time(of), self.time(over)
        return theirs / ours if ours and theirs else None

    def roofline_fraction(self) -> float | None:
        ours = self.time(OURS)
        return self.rows[OURS]["floor_time"] / ours if ours else None


def new_row(case: str, pass_name: str, implementation: str) -> Row:
    name = f"{case}/{pass_name}/{implementation}"
    return {"name": name, "run_type": "iteration", "iterations": 0, "real_time": 0, "cpu_time": 0, "time_unit": "us"}


def failed(row: Row, why: str) -> Row:
    return {**row, "error_occurred": True, "error_message": why}


def skipped(row: Row, why: str) -> Row:
    return {**row, "skipped": True, "skip_message": why}


def trouble(row: Row) -> str:
    """Why a row has no time, or "" if it has one."""
    if row.get("error_occurred"):
        return f"FAILED: {row['error_message']}"
    return f"skipped: {row['skip_message']}" if row.get("skipped") else ""


def is_ours(implementation: str) -> bool:
    return implementation in (OURS, PATCHED, RECORDED, GRAPH)


def our_failures(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.get("error_occurred") and is_ours(row["name"].rsplit("/", 1)[1])]


def lines_of(rows: Sequence[Row]) -> list[Line]:
    lines: dict[tuple[str, str], Line] = {}
    for row in rows:
        case, pass_name, implementation = row["name"].rsplit("/", 2)
        lines.setdefault((case, pass_name), Line(case, pass_name, {})).rows[implementation] = row
    return list(lines.values())


def rounded(value: float, digits: int = 4) -> float:
    return float(f"{value:.{digits}g}")


def write(run: Run, path: Path) -> None:
    """A row to a line, so that the file is small and its changes can be read."""
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in run.rows)
    text = f'{{"context": {json.dumps(run.context, indent=1)},\n"benchmarks": [\n{rows}\n]}}\n'
    write_whole({path: text.encode()})


def read(path: Path) -> Run:
    """Raises OSError, or ValueError if `path` is not a result file of this format."""
    try:
        content = json.loads(path.read_bytes())  # From bytes it also takes UTF-16 and a byte-order mark.
        version = content["context"]["format_version"]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} was not written by fatops bench --json, or is damaged: {error}") from None
    except (KeyError, TypeError):
        raise ValueError(f"{path} was not written by fatops bench --json: it has no context.format_version") from None
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version!r}, and this fatops reads version {FORMAT_VERSION}")
    try:
        _expect_keys("the file", content, {"benchmarks": list})
        _check_context(content["context"])
        _check_rows(content["benchmarks"], bool(content["context"].get("networks")))
    except ValueError as error:
        raise ValueError(f"cannot read results from {path}: {error}") from None
    return Run(content["context"], content["benchmarks"])


def _check_context(context: dict[str, Any]) -> None:
    _expect_keys("context", context, _CONTEXT_KEYS)
    _expect_keys("context", context, {"driver_version": str} if context["device"] == "cuda" else {})
    for key, kind in (("images", str), ("flop_per_second", float)):
        _expect_keys(key, context[key], dict.fromkeys(context[key], kind))


def _check_rows(rows: list[Any], networks: bool) -> None:
    names = set()
    for index, row in enumerate(rows):
        _expect_keys(f"row {index + 1}", row, {"name": str})
        name = row["name"]
        if name.count("/") < 2 or name in names:
            raise ValueError(f"row {index + 1} must have a name CASE/PASS/IMPLEMENTATION of its own, got {name!r}")
        names.add(name)
        if name.startswith(f"{NETWORK}/") != networks:
            raise ValueError(f"context.networks is {networks}, which does not fit {name}")
        if row.get("error_occurred") or row.get("skipped"):
            keys: dict[str, type] = {"error_message" if row.get("error_occurred") else "skip_message": str}
        elif networks:
            keys = {"real_time": float, **_NETWORK_KEYS}
        else:
            keys = {"real_time": float, **(_OUR_KEYS if name.endswith(f"/{OURS}") else {})}
        keys.update({key: float for key in ("peak_extra_bytes", "floor_time") if row.get(key) is not None})
        sizes = () if "voxels" not in row else ("voxels",) if networks else ("voxels", "pairs")
        _expect_keys(name, row, {**keys, **dict.fromkeys(sizes, float)})
        if row.get("time_unit") != "us":
            raise ValueError(f"time_unit of {name} must be 'us', got {row.get('time_unit')!r}")


def _expect_keys(owner: str, entries: Any, kinds: dict[str, type]) -> None:
    for key, kind in kinds.items():
        if not isinstance(entries, dict) or key not in entries:
            raise ValueError(f"{owner} has no {key}")
        value = entries[key]
        if not (type(value) in (int, float) and 0 <= value < math.inf if kind is float else isinstance(value, kind)):
            raise ValueError(f"{key} of {owner} must be {_KIND_NAMES[kind]}, got {value!r:.80}")
