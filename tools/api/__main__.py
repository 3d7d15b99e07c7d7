"""Compares the public API with its record, or records it. What the record holds may not be removed or changed."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import cpp
import python
from docs import Docs

ROOT = Path(__file__).resolve().parents[2]
HEADING = "# The public API, written by `./dev api`. A line that goes or changes breaks someone's code."


def report(title: str, lines: list[str]) -> None:
    if lines:
        print(title, *lines, sep="\n  ")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev api", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail on any difference")
    parser.add_argument("--accept-breaks", action="store_true", help="record removals and changes too")
    parser.add_argument("--record", type=Path, default=ROOT / "tests" / "release" / "api.txt", help="the record")
    parser.add_argument("--include", type=Path, default=ROOT / "include", help="the folder that holds fatops/*.h")
    arguments = parser.parse_args()

    headers = cpp.Headers(arguments.include)
    entries = [*([line] for line in headers.lines()), *python.entries(Docs(ROOT))]
    current = {forms[0] for forms in entries}
    recorded = set(arguments.record.read_text(encoding="utf-8").splitlines()) - {HEADING}
    broken = sorted(recorded.difference(*entries))
    added = sorted(current - recorded)
    undocumented = headers.undocumented()

    report("Removed or changed, which breaks callers (if that is meant: ./dev api --accept-breaks):", broken)
    report("Declared in a public header with no comment:", undocumented)
    report("Not yet recorded (run ./dev api):" if arguments.check else "New:", added)
    if undocumented or (broken and not arguments.accept_breaks):
        return 1
    if arguments.check:
        return 1 if added or broken else 0
    arguments.record.write_text("\n".join([HEADING, *sorted(current), ""]), encoding="utf-8")
    return 0


sys.exit(main())
