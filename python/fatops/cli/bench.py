"""`fatops bench`: this machine's benchmark report."""

from __future__ import annotations

import argparse
import importlib.util
import re
import sys
import time
from pathlib import Path
from typing import Any

from fatops.bench import clouds, pages, results, suite, tables
from fatops.bench.cases import Cloud
from fatops.cli import CommandError
from fatops.cli._options import add_columns, check_output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="time only small cases, which takes seconds")
    parser.add_argument("--networks", action="store_true", help="time whole models instead of single operators")
    parser.add_argument("--filter", default="", metavar="REGEX", help="time only the cases whose name contains a match")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU, or else the CPU)")
    parser.add_argument(
        "--points",
        action="append",
        default=[],
        metavar="FILE[:VOXEL[:COPIES]]",
        help=f"add a point cloud, cut into voxels of that size (default {clouds.DEFAULT_VOXEL}) and repeated under "
        "that many batch indices; may be given several times",
    )
    add_columns(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results in Google Benchmark's layout")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write a page with plots, DIR/index.html")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--load", type=Path, metavar="FILE", help="measure nothing: show the results in FILE")
    instead.add_argument(
        "--compare", type=Path, nargs=2, metavar=("A", "B"), help="measure nothing: set two result files side by side"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        if arguments.compare:
            if arguments.json or arguments.report:
                raise CommandError("--compare only prints; it cannot be used with --json or --report")
            print("\n".join(tables.comparison(*_load(arguments.compare, arguments.filter))))
            return 0
        source = _load([arguments.load], arguments.filter)[0] if arguments.load else _request(arguments)
        _check_outputs(arguments)
        measured = _show(source) if isinstance(source, results.Run) else _measure(source)
        if arguments.json:
            results.write(measured, arguments.json)
        if arguments.report:
            print(f"The report is {pages.write_report(measured, arguments.report)}")
    except re.error as error:
        raise CommandError(f"--filter must be a regular expression, got {arguments.filter!r}: {error}") from None
    except (OSError, ValueError, suite.SuiteError) as error:
        raise CommandError(str(error)) from None
    failures = results.our_failures(measured.rows)
    for row in failures:
        print(f"{row['name']} {results.trouble(row)}", file=sys.stderr)
    return 1 if failures else 0


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Finds what would stop the results from being written before minutes are spent on them."""
    others = [("--load", arguments.load), *(("--points", clouds.split_option(text)[0]) for text in arguments.points)]
    if arguments.report:
        if importlib.util.find_spec("matplotlib") is None:
            raise CommandError("--report draws with Matplotlib: pip install matplotlib")
        page = arguments.report / pages.INDEX
        pages.check_replaceable(page)
        arguments.report.mkdir(parents=True, exist_ok=True)
        check_output("--report", page, others)
        others.append(("--report", page))
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        check_output("--json", arguments.json, others)


def _request(arguments: argparse.Namespace) -> suite.Request:
    re.compile(arguments.filter)
    if arguments.device is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", arguments.device):
        raise CommandError(f"--device must be cpu, cuda or cuda:N, got {arguments.device!r}")
    if importlib.util.find_spec("torch") is None:
        raise CommandError("each answer is checked against PyTorch and timed beside it: pip install torch")
    added = [_user_cloud(text, arguments.columns, arguments.networks) for text in arguments.points]
    every = clouds.built_in_clouds(arguments.quick, arguments.networks) + added
    names = [cloud.name for cloud in every]
    for name in names:
        if names.count(name) > 1:
            raise CommandError(f"two point clouds would both be called {name}; rename a file")
    return suite.Request(arguments.device, arguments.quick, arguments.filter, every, arguments.networks)


def _user_cloud(text: str, columns: int | None, turned: bool) -> Cloud:
    try:
        return clouds.user_cloud(text, columns, turned)
    except ValueError as error:
        raise CommandError(f"--points {text}: {error}") from None


def _load(paths: list[Path], pattern: str) -> list[results.Run]:
    runs = [
        loaded._replace(rows=[row for row in loaded.rows if re.search(pattern, row["name"].rsplit("/", 2)[0])])
        for loaded in map(results.read, paths)
    ]
    if not any(each.rows for each in runs):
        files = " or ".join(map(str, paths))
        raise CommandError(f"no case in {files} matches {pattern!r}" if pattern else f"there is no case in {files}")
    return runs


def _show(loaded: results.Run) -> results.Run:
    lines = results.lines_of(loaded.rows)
    for line in lines:
        if results.OURS not in line.rows:
            raise CommandError(f"--load: the file has no row {line.case}/{line.pass_name}/{results.OURS}")
    print(tables.terminal_heading(loaded))
    for line in lines:
        print(tables.terminal_line(line))
    return loaded


def _measure(request: suite.Request) -> results.Run:
    start = time.monotonic()
    context: dict[str, Any] = {}
    rows: dict[str, results.Row] = {}
    finished = total = 0
    profiling = False
    for kind, content in suite.run_suite(request):
        if kind == "context":
            context = content
            print(tables.terminal_heading(results.Run(context, [])), flush=True)
            continue
        _draw_progress("")
        if kind == "cases":
            total = content
        else:
            finished += 1
            if not profiling and any(row["name"] in rows for row in content):
                profiling = True
                print("\nThe same, with the GPU's time from a profiled call:")
            rows.update((row["name"], row) for row in content)
            for line in results.lines_of(content):
                print(tables.terminal_line(line), flush=True)
        _draw_progress(f"[{'#' * (40 * finished // total):40}] {finished}/{total}" if finished < total else "")
    print(f"\nThat took {time.monotonic() - start:.0f} s.")
    return results.Run(context, list(rows.values()))


def _draw_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
