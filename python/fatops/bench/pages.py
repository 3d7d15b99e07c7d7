"""Results as a page with plots: HTML for `fatops bench --report`, and Markdown for the documentation."""

from __future__ import annotations

import html
import re
import statistics
from pathlib import Path
from typing import NamedTuple, Sequence, Union

from fatops._files import write_whole
from fatops.bench import plots, tables
from fatops.bench.results import OURS, PLAIN, Line, Run, lines_of, trouble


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

_COLUMNS = [
    (
        "fatops, PyTorch",
        "The median time per call: the GPU's own, from CUDA events, or the wall time on a CPU. PyTorch is the plain"
        " form in `fatops.reference.with_torch`, in the same run.",
    ),
    ("spread", "The longest batch of calls less the shortest, over the median, from 3 to 7 batches."),
    ("wall", "Eager calls back to back through autograd, with the host's cost."),
    (
        "floor",
        "The longer of two times: the bytes that the pass must move at the copy's rate, and its arithmetic at the "
        "matrix product's.",
    ),
    (
        "share",
        "The floor over the time of fatops. It can pass 100% where the data fits in a cache; in the backward "
        "pass of `bias_act`, whose floor counts three arrays; and in fp32 sparse convolution, which uses tensor cores "
        "while the fp32 matrix product does not.",
    ),
    (
        "extra MB",
        "The most GPU memory that a call holds beyond its operands and results, with what it saves for the backward"
        " pass. It is not measured on a CPU.",
    ),
    ("cache", "Cold if successive calls go through copies of the operands that together exceed the L2 cache."),
]

METHOD: list[Block] = [
    Heading(2, "Method"),
    "Every answer is compared with the plain PyTorch form in fp32 before it is timed. Inputs require gradients, so the "
    "forward pass is that of training. The backward pass is timed alone and gives every gradient.",
    Table(("column", "meaning"), _COLUMNS),
    "On a GPU, fatops is timed by replaying a CUDA graph of many calls, with a rest as long before each replay, and so "
    "are the plain forms of bilinear deformable attention, sparse convolution and correlation. The other plain forms "
    "are queued while the GPU is kept busy. Building a map waits for the GPU, so there the GPU time is that in which "
    "PyTorch's profiler sees a kernel running; the wall time is what a program sees. The card rests for 60 ms before "
    "calls of over 2 ms are timed, so that its clock recovers. A GPU time whose spread is above 3% is taken up to "
    "twice more, with pauses between the batches, and the one with the least spread is kept.",
    "Deformable attention rotates through 2 to 48 sets of inputs. Only its value is in the case's dtype: locations and "
    "weights stay fp32, and the plain form runs under autocast. Local cases sample around each query's own pixel with "
    "a deviation of 2 pixels, and the others uniformly. `bias_act` and `upfirdn2d` rotate their outputs too, at "
    "batch 4; 128x256 means 128 channels at a resolution of 256, and cuDNN has PyTorch's default settings.",
    "`filtered_lrelu` has the filtered layers of StyleGAN3-T and -R at batch 4; its forward pass records what the "
    "backward pass needs, which includes the bias gradient.",
    "Sparse convolution uses the same buffers each time, with its map built beforehand and autograd on the calling "
    "thread. c64 is a 3x3x3 submanifold layer from 64 to 64 channels; the stem is 5x5x5, the head 1x1x1, and strided "
    "and transposed layers are 2x2x2 with stride 2. TF32 is allowed only in the tf32 cases, and the plain form is "
    "timed only in fp32, with a written-out backward pass and no gather for the centre of a submanifold kernel.",
]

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


def blocks_of(run: Run, plot_prefix: str) -> list[Block]:
    """The section of one machine."""
    lines = lines_of(run.rows)
    blocks: list[Block] = [
        Heading(2, run.context["device_name"]),
        " ".join(tables.describe_machine(run.context)),
        _summary(lines),
        "Below, times are microseconds per call, and a pair is forward / backward.",
    ]
    for group in dict.fromkeys(line.group for line in lines):
        members = [line for line in lines if line.group == group]
        title = group.replace("/", " on ")
        blocks.append(Heading(3, title))
        blocks += _cloud_sizes(members)
        if any(line.time(OURS) for line in members):
            blocks.append(Plot(plot_prefix + re.sub(r"[^\w.-]", "-", group) + ".svg", title, members))
        blocks.append(_details(members))
    return blocks


def write_report(run: Run, folder: Path) -> Path:
    """Returns the page's path. Raises ValueError rather than replace a file that is not part of a report."""
    blocks = [Heading(1, "fatops benchmark"), *blocks_of(run, ""), *METHOD]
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


def _summary(lines: Sequence[Line]) -> Table:
    rows = []
    for operator, pass_name in dict.fromkeys((line.operator, line.pass_name) for line in lines):
        members = [line for line in lines if (line.operator, line.pass_name) == (operator, pass_name)]
        shares = list(filter(None, map(Line.floor_share, members)))
        speedups = list(filter(None, map(Line.speedup, members)))
        figures = [tables.geometric_mean(speedups), min(speedups), max(speedups)] if speedups else [None] * 3
        share = tables.percent(statistics.median(shares) if shares else None)
        rows.append([f"{operator} {pass_name}", str(len(shares)), *(tables.number(x, "x") for x in figures), share])
    return Table(
        ("pass", "cases", "speed-up over PyTorch, geometric mean", "least", "most", "median share of floor"), rows
    )


def _cloud_sizes(lines: Sequence[Line]) -> list[str]:
    for line in lines:
        row = line.rows[OURS]
        if "voxels" in row:
            return [f"{row['voxels']:,} voxels, with {row['pairs']:,} pairs in {line.label.split()[0]}."]
    return []


def _details(lines: Sequence[Line]) -> Table:
    """A row for each case, with its passes side by side in each cell. Columns with nothing in them are left out."""
    peers = sorted({name for line in lines for name in line.rows} - {OURS, PLAIN})
    headings = ["case", *tables.HEADINGS[2:], *peers, "remarks"]
    rows = []
    for label in dict.fromkeys(line.label for line in lines):
        passes = [line for line in lines if line.label == label]
        cells = [tables.cells(line)[2:] + [tables.number(line.time(peer)) for peer in peers] for line in passes]
        columns = zip(headings[1:], zip(*cells))
        merged = [texts[0] if name == "cache" or set(texts) == {"-"} else " / ".join(texts) for name, texts in columns]
        remarks = [f"{name} {trouble(row)}" for line in passes for name, row in line.rows.items() if trouble(row)]
        only_backward = passes[0].pass_name == "backward"
        rows.append([f"{label}, backward" if only_backward else label, *merged, "; ".join(dict.fromkeys(remarks))])
    used = [index for index in range(len(headings)) if any(row[index] not in ("", "-") for row in rows)]
    return Table([headings[index] for index in used], [[row[index] for index in used] for row in rows])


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
    return f"<{tag}>{content}</{tag}>"
