"""The timers. Each takes `run(calls)`, which makes that many calls, and gives microseconds per call.

There are three ways to take a GPU time, the first two with CUDA events:

- "graph" replays a CUDA graph of the calls, so that no launch cost is counted.
- "queued" queues the calls while the GPU is kept busy, which hides the host without the risk of a failed capture.
  It counts about a microsecond between kernels, which differs between processes, so it does not suit many short ones.
- "kernels" is the time in which the profiler saw the GPU at work, for calls that wait for the GPU themselves. It
  also replaces "queued" where the host cannot get ahead, since the events would then count the GPU's idle time.
"""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
import warnings
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sequence

import torch

Run = Callable[[int], object]

_BATCH_MICROSECONDS = 4000
_MAX_CALLS = 100
_MAX_HEAD_START_MICROSECONDS = 10_000
_HEAD_START_FACTORS = (1, 3, 9)  # Tried in turn while the host is late.
_PAUSE_SECONDS = (0, 0.01, 0.04)  # Before each batch, tried in turn while the batches disagree.
_STEADY_SPREAD = 0.03
_HEAVY_CALL_MICROSECONDS = 2000  # Shorter calls repeat within 5% without a rest.
_RECOVERY_SECONDS = 0.06  # An H100's clock stays low for some 40 ms after a heavy load.
_CYCLES_PER_MICROSECOND = 2500  # No GPU's clock is much faster.


class ProfilerUnavailableError(Exception):
    """The driver or this build of PyTorch does not allow profiling."""


class _LateHostError(Exception):
    """The GPU always starts before an action is queued: the action waits for the GPU, or fills the driver's queue."""


class Timing(NamedTuple):
    median: float
    spread: float
    """The longest batch less the shortest, over the median."""
    calls: int
    method: str = "eager"


def wall_time(run: Run, device: torch.device) -> Timing:
    """Eager calls back to back, with the host's cost. The caller has already made one call, to warm up."""
    batch = functools.partial(eager_batch, run, device)
    first = batch(1)
    if first > 1e6:  # Seconds per call: the noise is small, and more repeats would dominate the run.
        return _summary([first], 1)
    if first > 1e5:
        return _summary([first, batch(1), batch(1)], 1)
    calls = _calls_per_batch(min(first, batch(1)), 1)
    return _summary([batch(calls) for _ in range(_batches(first, device))], calls)


def steady_wall_time(run: Run, device: torch.device) -> float:
    """The same for a whole network, whose host work overlaps the GPU's work on the call before."""
    if device.type != "cuda":
        return wall_time(run, device).median
    return statistics.median(eager_batch(run, device, 4) for _ in range(5))


def repeated(action: Callable[[], object]) -> Run:
    def run(calls: int) -> None:
        for _ in range(calls):
            action()

    return run


def autograd_on_this_thread() -> ContextManager[object]:
    """A backward pass then spends no time on waking another thread."""
    switch = getattr(torch.autograd, "set_multithreading_enabled", None)
    return switch(False) if switch else contextlib.nullcontext()


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """The work inside follows all earlier work, and precedes all later work."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.synchronize()


def on_default_stream(device: torch.device, wanted: bool = True) -> ContextManager[None]:
    return on_stream(torch.cuda.default_stream()) if wanted and device.type == "cuda" else contextlib.nullcontext()


def gpu_time(run: Run, device: torch.device, method: str, wall: Timing, sets: int) -> Timing:
    """The device's time alone. `run` goes on through `sets` of operands from where it last stopped."""
    if device.type != "cuda":
        return wall
    if wall.median > _HEAVY_CALL_MICROSECONDS:
        time.sleep(_RECOVERY_SECONDS)  # From the calls that gave `wall`.
    batches = _batches(wall.median, device)
    if method == "graph":
        calls = _calls_per_batch(wall.median, sets)
        return _steadiest(_replayer(functools.partial(run, calls)), batches, calls, method)
    # A call may make thousands of launches. The driver's queue holds only so many, and the profiler is slow on each.
    calls = max(min(int(_BATCH_MICROSECONDS / wall.median), _MAX_CALLS), 1)
    batch = functools.partial(run, calls)
    if method == "queued":
        head_start = min(1.5 * calls * wall.median, _MAX_HEAD_START_MICROSECONDS)
        with contextlib.suppress(_LateHostError):
            return _steadiest(functools.partial(_queued_time, batch, head_start), batches, calls, method)
    try:
        return _steadiest(functools.partial(busy_time, batch), 3, calls, "kernels")
    except ProfilerUnavailableError:
        return wall


def _steadiest(time_of_batch: Callable[[], float], batches: int, calls: int, method: str) -> Timing:
    """Under load a card lowers its clock, by an amount that differs from run to run. Pauses let it recover."""
    attempts: list[Timing] = []
    for pause in _PAUSE_SECONDS:
        times = []
        for _ in range(batches):
            time.sleep(pause)
            times.append(time_of_batch() / calls)
        attempts.append(_summary(times, calls))
        if attempts[-1].spread <= _STEADY_SPREAD:
            break
    return min(attempts, key=lambda attempt: attempt.spread)._replace(method=method)


def _queued_time(action: Callable[[], object], head_start: float) -> float:
    for factor in _HEAD_START_FACTORS:
        taken, queued_in_time = _between_events(action, factor * head_start)
        if queued_in_time:
            return taken
    raise _LateHostError


def captured(action: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A CUDA graph of `action`, and what `action` returned."""
    # torch.cuda.graph would collect garbage, which takes longer than the timing, and move to a stream of its own,
    # whereas a backward pass runs on the stream of its forward pass. The current stream must not be the default.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        return graph, action()
    finally:
        graph.capture_end()


def _replayer(action: Callable[[], object]) -> Callable[[], float]:
    """Captures `action`. The result rests the GPU for as long as a replay takes, and then times one."""
    graph = captured(action)[0]
    with_upload = _between_events(graph.replay, 0)[0]
    rest = min(max(with_upload, 500), _MAX_HEAD_START_MICROSECONDS)
    return lambda: _between_events(graph.replay, rest)[0]


def eager_batch(run: Run, device: torch.device, calls: int) -> float:
    _synchronize(device)
    start = time.perf_counter()
    run(calls)
    _synchronize(device)
    return (time.perf_counter() - start) * 1e6 / calls


def _between_events(action: Callable[[], object], head_start: float) -> tuple[float, bool]:
    """The GPU's microseconds for an action, and whether the host queued it within `head_start` microseconds."""
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(head_start * _CYCLES_PER_MICROSECOND))
    before.record()
    action()
    after.record()
    queued_in_time = not before.query()
    torch.cuda.synchronize()
    return 1000 * before.elapsed_time(after), queued_in_time


def busy_time(action: Callable[[], object]) -> float:
    """The microseconds in which a kernel, copy or fill that `action` causes is running."""
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        # It clears them at the end of a cycle, and there is only one.
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            action()
            torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    if not on_gpu:
        raise ProfilerUnavailableError("PyTorch's profiler cannot see this GPU's kernels")
    return covered([(event.time_range.start, event.time_range.end) for event in on_gpu])


def covered(intervals: Sequence[tuple[float, float]]) -> float:
    """The length of their union, since kernels may overlap."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _calls_per_batch(microseconds: float, multiple: int) -> int:
    return multiple * math.ceil(min(_BATCH_MICROSECONDS / microseconds, _MAX_CALLS) / multiple)


def _batches(microseconds: float, device: torch.device) -> int:
    # A GPU repeats itself better than a CPU does, so its long calls need fewer batches.
    return 3 if microseconds > (5000 if device.type == "cuda" else 30_000) else 7


def _summary(batches: Sequence[float], calls: int) -> Timing:
    median = statistics.median(batches)
    return Timing(median, (max(batches) - min(batches)) / median, calls * len(batches))


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
