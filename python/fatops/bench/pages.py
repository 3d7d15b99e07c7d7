"""Results as a page with plots: HTML for `fatops bench --report`, and Markdown for the documentation."""

from __future__ import annotations

import html
import re
import statistics
from pathlib import Path
from typing import NamedTuple, Sequence, Union

from fatops._files import write_whole
from fatops.bench import method, plots, tables
from fatops.bench.results import GRAPH, ORIGINAL, OURS, PATCHED, PLAIN, RECORDED, Line, Run, lines_of, trouble


class Heading(NamedTuple):
    level: int
    text: str


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class Plot(NamedTuple):
    path: str
    """Relative to the page."""
    title: str
    lines: Sequence[Line]


Block = Union[str, Heading, Table, Plot]

INDEX = "index.html"
_PAGE_MARK = b"<title>fatops benchmark</title>"
_MARK_BYTES = 4096  # A page's title and a plot's fingerprint come well before this.

_HTML_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<title>fatops benchmark</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem; color: #222; }
p { max-width: 56rem; }
img { max-width: 100%; }
.table { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2rem 0.6rem; border-bottom: 1px solid #ddd; text-align: left; }
.figures th, .figures td { white-space: nowrap; }
.figures :is(th, td):not(:first-child) { text-align: right; }
</style>
"""


def summary_of(run: Run) -> list[Block]:
    lines, machine = lines_of(run.rows), " ".join(tables.describe_machine(run.context))
    if run.has_networks:
        legend = (
            "Times are milliseconds of wall time. In brackets is the speed-up over the faster of the original and the "
            "best peer. The last two columns take a change to the program: `fatops.dropin.patch` for StyleGAN or "
            "`fatops.sparse.record` for a sparse network, and then a CUDA graph."
        )
        return [machine, legend, _network_summary(lines)]
    legend = (
        "A speed-up is the geometric mean over the cases that both implementations ran, with the lowest and the "
        "highest in brackets. PyTorch means the reference implementation."
    )
    return [machine, legend, _operator_summary(lines)]


def details_of(run: Run, plot_prefix: str) -> list[Block]:
    """Every case, after what is needed to read it."""
    if run.has_networks:
        blocks: list[Block] = [Table(("implementation", "meaning"), method.NETWORK_IMPLEMENTATIONS)]
        blocks += method.NETWORK_DETAILS
    else:
        blocks = ["Times are microseconds per call, and a pair of numbers is forward / backward."]
        blocks += [Table(("column", "meaning"), method.OPERATOR_COLUMNS), *method.OPERATOR_DETAILS]
    blocks.insert(0, Heading(2, "Reading the tables"))
    lines = lines_of(run.rows)
    for group in dict.fromkeys(line.group for line in lines):
        members = [line for line in lines if line.group == group]
        if run.has_networks:
            blocks += [Heading(2, group.partition("/")[2]), _network_details(members)]
            continue
        title = group.replace("/", " on ")
        blocks += [Heading(2, title), *_cloud_sizes(members)]
        if any(line.time(OURS) for line in members):
            blocks.append(Plot(plot_prefix + re.sub(r"[^\w.-]", "-", group) + ".svg", title, members))
        blocks.append(_operator_details(members))
    return blocks


def write_report(run: Run, folder: Path) -> Path:
    """Returns the page's path. Raises ValueError rather than replace a file that is not part of a report."""
    blocks = [Heading(1, "fatops benchmark"), *method.SUMMARY, *summary_of(run), *details_of(run, "")]
    text = _HTML_HEAD + "\n".join(map(_as_html, blocks)) + "\n</html>\n"
    files = {**plot_files(blocks, folder), folder / INDEX: text.encode()}
    for path in files:
        check_replaceable(path)
    write_whole(files)
    return folder / INDEX


def check_replaceable(path: Path) -> None:
    """The user names only a report's folder, so a file there may be theirs."""
    if not path.is_file():
        return
    with open(path, "rb") as file:
        start = file.read(_MARK_BYTES)
    if start and not (_PAGE_MARK in start or plots.has_fingerprint(start)):
        raise ValueError(f"the report would overwrite {path}, which fatops did not write; choose another folder")


def plot_files(blocks: Sequence[Block], folder: Path) -> dict[Path, bytes]:
    return {folder / block.path: plots.as_svg(block.title, block.lines) for block in blocks if isinstance(block, Plot)}


def as_markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(map(_as_markdown, blocks)) + "\n"


def _operator_summary(lines: Sequence[Line]) -> Table:
    def speedups(members: Sequence[Line], over: str) -> str:
        ratios = list(filter(None, (line.speedup(over) for line in members)))
        if not ratios:
            return "-"
        mean = tables.number(tables.geometric_mean(ratios), tables.TIMES)
        return f"{mean} ({tables.number(min(ratios))} to {tables.number(max(ratios))})"

    rows = []
    for operator, pass_name in dict.fromkeys((line.operator, line.pass_name) for line in lines):
        members = [line for line in lines if (line.operator, line.pass_name) == (operator, pass_name)]
        fractions = list(filter(None, map(Line.roofline_fraction, members)))
        median = tables.percent(statistics.median(fractions) if fractions else None)
        ratios = [speedups(members, ORIGINAL), speedups(members, PLAIN)]
        rows.append([f"{operator} {pass_name}", str(len(fractions)), *ratios, median])
    headings = ("pass", "cases", "speed-up over the original", "speed-up over PyTorch", "median % roofline")
    return _without_empty_columns(headings, rows)


def _network_summary(lines: Sequence[Line]) -> Table:
    rows = [
        [
            f"{line.group.partition('/')[2]} {line.label}, {line.pass_name}",
            tables.milliseconds(line.time(ORIGINAL)),
            tables.best_peer([line]),
            tables.time_and_speedup(line, OURS),
            tables.percent(tables.idle_fraction(line.rows[OURS])),
            tables.time_and_speedup(line, line.fastest([PATCHED, RECORDED])),
            tables.time_and_speedup(line, GRAPH),
        ]
        for line in lines
        if line.time(OURS)
    ]
    headings = ("model", "original", "best peer", "fatops", "its GPU idle", "patched or recorded", "in a CUDA graph")
    return _without_empty_columns(headings, rows)


def _network_details(lines: Sequence[Line]) -> Table:
    rows = [
        [
            f"{line.label}, {line.pass_name}: {name}",
            f"{row['voxels']:,}" if "voxels" in row else "-",
            *tables.network_cells(line, name)[3:],
            trouble(row),
        ]
        for line in lines
        for name, row in line.rows.items()
    ]
    return _without_empty_columns(("case", "voxels", *tables.NETWORK_HEADINGS[3:], "remarks"), rows)


def _without_empty_columns(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    used = [index for index in range(len(headings)) if any(row[index] not in ("", "-") for row in rows)]
    return Table([headings[index] for index in used], [[row[index] for index in used] for row in rows])


def _cloud_sizes(lines: Sequence[Line]) -> list[str]:
    for line in lines:
        row = line.rows[OURS]
        if "voxels" in row:
            return [
                f"The cloud has {row['voxels']:,} voxels, which make {row['pairs']:,} pairs in {line.label.split()[0]}."
            ]
    return []


def _operator_details(lines: Sequence[Line]) -> Table:
    """A row for each case, with its passes side by side in each cell."""
    peers = sorted({name for line in lines for name in line.rows} - {OURS, PLAIN})
    headings = ["case", *tables.HEADINGS[2:], *peers, "remarks"]
    rows = []
    for label in dict.fromkeys(line.label for line in lines):
        passes = [line for line in lines if line.label == label]
        cells = [tables.cells(line)[2:] + [tables.number(line.time(peer)) for peer in peers] for line in passes]
        columns = zip(headings[1:], zip(*cells))
        merged = [texts[0] if name == "cache" else tables.paired(texts) for name, texts in columns]
        remarks = [f"{name} {trouble(row)}" for line in passes for name, row in line.rows.items() if trouble(row)]
        only_backward = passes[0].pass_name == "backward"
        rows.append([f"{label}, backward" if only_backward else label, *merged, "; ".join(dict.fromkeys(remarks))])
    return _without_empty_columns(headings, rows)


def _has_figures(table: Table) -> bool:
    return len(table.headings) > 2


def _as_markdown(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * block.level} {block.text}"
    if isinstance(block, Plot):
        return f"![Times of {block.title}]({block.path})"
    if isinstance(block, Table):
        rule = ["---"] + ["--:" if _has_figures(block) else "---"] * (len(block.headings) - 1)
        rows = ([cell.replace("|", r"\|") for cell in row] for row in (block.headings, rule, *block.rows))
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return block


def _as_html(block: Block) -> str:
    if isinstance(block, Heading):
        return _element(f"h{block.level}", block.text)
    if isinstance(block, Plot):
        return f'<img src="{html.escape(block.path)}" alt="Times of {html.escape(block.title)}">'
    if isinstance(block, Table):
        rows = ["".join(_element("th", cell) for cell in block.headings)]
        rows += ["".join(_element("td", cell) for cell in row) for row in block.rows]
        body = "\n".join(f"<tr>{row}</tr>" for row in rows)
        return f'<div class="table{" figures" if _has_figures(block) else ""}"><table>\n{body}\n</table></div>'
    return _element("p", block)


def _element(tag: str, text: str) -> str:
    content = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))
    content = re.sub(r"\*\*([^*]+)\*\*", r"<strong>\1</strong>", content)
    return f"<{tag}>{content}</{tag}>"
