"""A plot of each case's times, beside its roofline."""

from __future__ import annotations

import hashlib
import io
import re
from typing import Sequence

from fatops.bench.results import ORIGINAL, OURS, PLAIN, Line

_ROOFLINE = "roofline"
_STYLES = {
    _ROOFLINE: {"marker": "|", "color": "#222222", "markersize": 9},
    PLAIN: {"marker": "s", "color": "#e08a1e", "markersize": 4.5},
    ORIGINAL: {"marker": "D", "color": "#c0392b", "markersize": 4},
    OURS: {"marker": "o", "color": "#1f6fb5", "markersize": 6},
}
_PEER_STYLES = ({"marker": "^", "color": "#3a9d5d"}, {"marker": "v", "color": "#a04ca8"})
_INCHES_PER_CASE = 0.19


def _points(lines: Sequence[Line]) -> dict[str, list[tuple[bool, str, float]]]:
    """For each series: whether a point is of a backward pass, its case's label and its time."""
    series: dict[str, list[tuple[bool, str, float]]] = {}
    for line in lines:
        times = {name: line.time(name) for name in line.rows}
        times[_ROOFLINE] = line.rows[OURS].get("floor_time")
        for name, time in times.items():
            if time:
                series.setdefault(name, []).append((line.pass_name == "backward", line.label, time))
    return series


def fingerprint(title: str, lines: Sequence[Line]) -> str:
    """Is written into a plot, so that a stale one can be told although each Matplotlib draws a little differently."""
    return hashlib.sha256(repr((title, _points(lines))).encode()).hexdigest()[:16]


def has_fingerprint(svg: bytes) -> bool:
    return re.search(rb"<dc:description>[0-9a-f]{16}</dc:description>", svg) is not None


def as_svg(title: str, lines: Sequence[Line]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, NullLocator

    labels = list(dict.fromkeys(line.label for line in lines))
    # Text stays text and identifiers are not random, so that the files are small and the same every time.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fatops", "font.size": 9}):
        figure = Figure(figsize=(9, 1.3 + _INCHES_PER_CASE * len(labels)), constrained_layout=True)
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        for index, (name, points) in enumerate(_points(lines).items()):
            style = _STYLES.get(name, _PEER_STYLES[index % len(_PEER_STYLES)])
            for backward, panel in enumerate(panels):
                mine = [(time, labels.index(label)) for side, label, time in points if side == backward]
                times, places = [time for time, _ in mine], [place for _, place in mine]
                panel.plot(times, places, linestyle="", label="PyTorch" if name == PLAIN else name, **style)
        for panel, pass_name in zip(panels, ("forward", "backward")):
            panel.set(xscale="log", xlabel=f"{pass_name}, microseconds", ylim=(len(labels) - 0.4, -0.6))
            panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
            panel.xaxis.set_minor_locator(NullLocator())
            panel.tick_params(length=0)
            panel.grid(color="#e4e4e4")
        low, high = panels[0].get_xlim()
        panels[0].set(xlim=(low / 1.5, max(high * 1.5, low * 20)), yticks=range(len(labels)), yticklabels=labels)
        panels[0].set_title(title, loc="left", fontsize=10)
        panels[1].legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncol=5,
            frameon=False,
            borderaxespad=0,
            handletextpad=0,
            columnspacing=0.6,
        )
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Description": fingerprint(title, lines)})
    return svg.getvalue()
