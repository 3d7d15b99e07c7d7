"""Checks the implementations of one whole model against each other, and times them in turns."""

from __future__ import annotations

import statistics
from typing import Callable

from torch import Tensor

from fatops.bench import results, timing
from fatops.bench.measure import check_answer, peak_extra_bytes
from fatops.bench.networks.network import Network, Step
from fatops.bench.results import Row, rounded

# Rounding to 16 bits in each of some tens of layers gives a few parts in a thousand.
_TOLERANCE = 3e-2
_ROUNDS = {"cuda": 7, "cpu": 3}
_BATCH_MICROSECONDS = 40_000
_MAX_CALLS = 4


class Race:
    """The implementations of one pass. A host's speed drifts, so they take turns, a short batch of calls each."""

    def __init__(self, network: Network, pass_name: str) -> None:
        self._network, self._pass_name = network, pass_name
        self._expected: Tensor | None = None
        self._entrants: dict[str, tuple[Step, Row]] = {}

    def enter(self, name: str, build: Callable[[], Step]) -> None:
        """Builds and checks an implementation, which also warms it up."""
        step = build()
        answer = step().float().clone()
        if self._expected is None:
            self._expected = answer
        row = results.new_row(self._network.case.name, self._pass_name, name)
        row["relative_error"] = rounded(check_answer("the output", answer, self._expected, _TOLERANCE), 2)
        self._entrants[name] = step, {**row, **self._network.sizes}

    def run(self, announce: Callable[[Row], None]) -> list[Row]:
        """`announce` is told whose turn it is, so that a crash is reported in the right row."""
        device = self._network.device
        calls: dict[str, int] = {}
        times: dict[str, list[float]] = {name: [] for name in self._entrants}
        for _ in range(1 + _ROUNDS[device.type]):
            for name, (step, row) in self._entrants.items():
                announce(row)
                taken = timing.eager_batch(timing.repeated(step), device, calls.get(name, 1))
                times[name].append(taken)
                calls.setdefault(name, min(max(round(_BATCH_MICROSECONDS / taken), 1), _MAX_CALLS))
        rows = []
        for name, (step, row) in self._entrants.items():
            announce(row)
            batches = times[name][1:]  # The first only sized the others.
            wall = statistics.median(batches)
            row.update(iterations=calls[name] * len(batches), cpu_time=rounded(wall), real_time=rounded(wall))
            row.update(spread=round((max(batches) - min(batches)) / wall, 3), method="eager")
            if device.type == "cuda":
                row["peak_extra_bytes"] = _peak_extra_bytes(step)
            rows.append(row)
        return rows


def _peak_extra_bytes(step: Step) -> int:
    return peak_extra_bytes(lambda index: [step()])


def profiled(step: Step) -> Row:
    """The keys of a row that say for how long the GPU is busy, or none if it cannot be profiled."""
    step()
    try:
        return {"real_time": rounded(timing.busy_time(step)), "method": "kernels"}
    except timing.ProfilerUnavailableError:
        return {}
