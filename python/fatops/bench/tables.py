"""Results as rows of text, for the terminal and for pages."""

from __future__ import annotations

import math
import statistics
from typing import Any, Sequence

from fatops.bench.results import NETWORK, OURS, PLAIN, Line, Row, Run, is_ours, lines_of, trouble

HEADINGS = (
    "case", "pass", "fatops", "spread", "wall", "roofline", "% roofline", "extra MB", "cache", "PyTorch", "speed-up"
)  # fmt: skip
_WIDTHS = (60, 8, 9, 6, 9, 8, 10, 8, 5, 9, 8)
NETWORK_HEADINGS = ("case", "pass", "implementation", "wall ms", "spread", "GPU ms", "GPU idle", "peak MB", "speed-up")
_NETWORK_WIDTHS = (56, 9, 15, 8, 6, 8, 8, 8, 8)
TIMES = "\N{MULTIPLICATION SIGN}"
_PEER_NAMES = {PLAIN: "PyTorch", "torch_compile": "torch.compile", "msda_triton": "msda-triton", "flexgemm": "FlexGEMM"}
_STEADY_MICROSECONDS = 50
_NOISE = 0.05


def number(value: float | None, suffix: str = "") -> str:
    """At least three significant digits, and no exponent."""
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}{suffix}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.0f}%"


def milliseconds(microseconds: float | None) -> str:
    return number(None if microseconds is None else microseconds / 1000)


def megabytes(size: float | None) -> str:
    return "-" if size is None else f"{size / 1e6:,.1f}"


def paired(texts: Sequence[str]) -> str:
    """The passes of one case in one cell."""
    return "-" if set(texts) == {"-"} else " / ".join(texts)


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(statistics.mean(map(math.log, values)))


def describe_machine(context: dict[str, Any]) -> list[str]:
    """Three sentences: the device, the software, and the rates behind the roofline."""
    images = ", ".join(sorted(set(context["images"].values())))
    detail = f"driver {context['driver_version']}" if context["device"] == "cuda" else f"{context['threads']} threads"
    code = "kernel image" if context["device"] == "cuda" else "instruction set"
    products = ", ".join(
        f"{number(rate / 1e12)} TFLOP/s in {dtype}" for dtype, rate in context["flop_per_second"].items()
    )
    return [
        f"{context['device_name']}, {detail}, {code} {images}.",
        f"fatops {context['fatops_version']}, PyTorch {context['torch_version']}, Python {context['python_version']}, "
        f"measured on {context['date'][:10]}.",
        f"A copy moves {number(context['copy_bytes_per_second'] / 1e9)} GB/s, and a matrix product does {products}.",
    ]


def cells(line: Line) -> list[str]:
    """One for each of `HEADINGS`."""
    ours = line.rows[OURS]
    measured = ["failed" if ours.get("error_occurred") else "skipped"] + ["-"] * 6
    if not trouble(ours):
        measured = [
            number(ours["real_time"]),
            percent(ours["spread"]),
            number(ours["cpu_time"]),
            number(ours["floor_time"]),
            percent(line.roofline_fraction()),
            megabytes(ours.get("peak_extra_bytes")),
            ours["cache"],
        ]
    return [line.case, line.pass_name, *measured, number(line.time(PLAIN)), number(line.speedup(), "x")]


def idle_fraction(row: Row) -> float | None:
    """The part of a whole model's wall time in which the GPU does nothing."""
    if trouble(row) or row["method"] != "kernels" or not row["cpu_time"]:
        return None
    return max(1 - row["real_time"] / row["cpu_time"], 0)


def network_cells(line: Line, name: str) -> list[str]:
    """One for each of `NETWORK_HEADINGS`."""
    row, idle = line.rows[name], idle_fraction(line.rows[name])
    measured = ["-"] * 6
    if not trouble(row):
        measured = [
            milliseconds(row["cpu_time"]),
            percent(row["spread"]),
            milliseconds(None if idle is None else row["real_time"]),
            percent(idle),
            megabytes(row.get("peak_extra_bytes")),
            number(line.speedup(line.rival(), name) if is_ours(name) else None, "x"),
        ]
    return [line.case, line.pass_name, name, *measured]


def time_and_speedup(line: Line, name: str) -> str:
    """A whole model's milliseconds, and its speed-up over the faster of the original and the best peer."""
    speedup = line.speedup(line.rival(), name)
    return milliseconds(line.time(name)) + (f" ({speedup:.1f}{TIMES})" if speedup else "")


def best_peer(passes: Sequence[Line]) -> str:
    """Its time in each pass, and its name."""
    names = [line.best_peer() for line in passes]
    show = milliseconds if passes[0].operator == NETWORK else number
    times = paired([show(line.time(name)) for line, name in zip(passes, names)])
    titles = " / ".join(dict.fromkeys(_PEER_NAMES.get(name, name) for name in names if name))
    return f"{times} ({titles})" if titles else times


def _remarks(line: Line) -> list[str]:
    """The peers' times, and the reason for each row that has none."""
    return [
        f"{name} {trouble(row) or number(row['real_time'])}"
        for name, row in line.rows.items()
        if trouble(row) or name not in (OURS, PLAIN)
    ]


def aligned(texts: Sequence[str], widths: Sequence[int] = _WIDTHS, left: int = 2) -> str:
    columns = enumerate(zip(texts, widths))
    return " ".join(text.ljust(width) if index < left else text.rjust(width) for index, (text, width) in columns)


def terminal_heading(run: Run) -> str:
    if run.has_networks:
        legend = "The speed-up is in wall time, over the fastest implementation that is not fatops."
        headings = aligned(NETWORK_HEADINGS, _NETWORK_WIDTHS, 3)
    else:
        legend = "Times are microseconds per call. Wall time includes the host, and the roofline is a lower bound."
        headings = aligned(HEADINGS)
    return "\n".join([*describe_machine(run.context), legend, "", headings])


def terminal_line(line: Line) -> str:
    """A whole model takes a line for each implementation."""
    if line.operator != NETWORK:
        return f"{aligned(cells(line))}  {'; '.join(_remarks(line))}".rstrip()
    return "\n".join(
        f"{aligned(network_cells(line, name), _NETWORK_WIDTHS, 3)}  {trouble(row)}".rstrip()
        for name, row in line.rows.items()
    )


def comparison(first: Run, second: Run) -> list[str]:
    """The rows that both runs timed, side by side. Raises ValueError if there are none."""
    times = [
        {f"{line.case}/{line.pass_name}/{name}": line.time(name) for line in lines_of(run.rows) for name in line.rows}
        for run in (first, second)
    ]
    pairs = [(name, time, times[1].get(name)) for name, time in times[0].items()]
    shared = [(name, a, b) for name, a, b in pairs if a and b]
    if not shared:
        raise ValueError("the two runs have no timed row in common")
    widths = (max(len(name) for name, _, _ in shared), 10, 10, 7)
    text = [f"{label}: {' '.join(describe_machine(run.context)[:2])}" for label, run in zip("AB", (first, second))]
    text += ["", aligned(("microseconds per call", "A", "B", "A / B"), widths, 1)]
    long = [(name, a / b) for name, a, b in shared if max(a, b) > _STEADY_MICROSECONDS]
    moved = {name for name, ratio in long if max(ratio, 1 / ratio) > 1 + _NOISE}
    for name, a, b in shared:
        text.append(aligned((name, number(a), number(b), f"{a / b:.2f}"), widths, 1) + (" *" if name in moved else ""))
    text.append("")
    ratios = [a / b for name, a, b in shared if name.endswith(f"/{OURS}")]
    if ratios:
        text.append(f"fatops is {geometric_mean(ratios):.2f} times as fast in B as in A (geometric mean).")
    text.append(
        f"{len(moved)} of the {len(long)} times above {_STEADY_MICROSECONDS} microseconds differ by more than "
        f"{percent(_NOISE)} (*). Rows not timed in both runs: {len(set(times[0]) | set(times[1])) - len(shared)}."
    )
    return text
