"""The child process that measures. See `fatops.bench.suite` for what it tells its parent."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from typing import Any, Callable, Iterator

import torch

import fatops
from fatops.bench import results, timing
from fatops.bench.cases import FAMILIES, Case
from fatops.bench.measure import Measurer
from fatops.bench.networks.measure import Race, profiled
from fatops.bench.networks.network import Network
from fatops.bench.results import OURS, Row

Send = Callable[[str, Any], None]


class UnusableDeviceError(Exception):
    """The device that was asked for cannot be timed."""


def open_device(name: str | None) -> torch.device:
    """The device called `name`, or the first GPU that both fatops and PyTorch can use, or else the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    device = torch.device(name if name and name != "cuda" else "cuda:0")
    if device.index >= torch.cuda.device_count():
        obstacle = f"PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
    else:
        report = fatops.selected_image(device=device)
        obstacle = report.reason if report.kind == "cpu" else ""
    if obstacle and name:
        raise UnusableDeviceError(f"cannot time {name}: {obstacle}")
    if obstacle:
        return torch.device("cpu")
    torch.cuda.set_device(device)
    # The default stream cannot be captured, and a backward pass runs where its forward pass ran and its leaves were
    # first used. So operators run on one other stream. Whole models go back to the default, as in a user's program:
    # any other costs a CPU-bound model 3 to 9%.
    torch.cuda.set_stream(torch.cuda.Stream())
    return device


def workload_of(case: Case, device: torch.device) -> Any:
    """The case's `Workload`, or its `Network`."""
    module, name = FAMILIES[case.family]["workload"].rsplit(".", 1)
    return getattr(importlib.import_module(f"fatops.bench.{module}"), name)(case, device)


def run_case(case: Case, device: torch.device, context: dict[str, Any], done: set[str], send: Send) -> None:
    """Sends the rows of `case` that are not `done`. Raises what leaves this process unfit for more work."""
    ours = [results.new_row(case.name, pass_name, OURS) for pass_name in case.passes]
    if case.cloud is not None and case.cloud.coordinates is None:
        for row in ours:
            send("row", results.skipped(row, case.cloud.why_absent))
        return
    if device.type == "cuda":
        torch.cuda.empty_cache()  # The pools of the last case's graphs.
    try:
        workload = workload_of(case, device)
        prepared = workload if isinstance(workload, Network) else Measurer(workload, context)
    except Exception as error:
        needs = case.parameters.get("needs") if isinstance(error, ModuleNotFoundError) else None
        for row in ours:
            send(
                "row", results.skipped(row, f"{error}: it needs {needs}") if needs else _unmeasured(row, error, device)
            )
        return
    if isinstance(prepared, Network):
        _run_network(prepared, done, send)
    else:
        _run_operator(prepared, done, send)


def _run_operator(measurer: Measurer, done: set[str], send: Send) -> None:
    case = measurer.workload.case
    for implementation in measurer.workload.implementations():
        for pass_name in case.passes:
            row = results.new_row(case.name, pass_name, implementation.name)
            if row["name"] not in done:
                with _attempt(row, measurer.workload.device, send):
                    send("row", measurer.measure(implementation, pass_name))


def _run_network(network: Network, done: set[str], send: Send) -> None:
    for pass_name in network.case.passes:
        race = Race(network, pass_name)
        with timing.on_default_stream(network.device), network.settings():
            for name, build in network.implementations(pass_name).items():
                row = results.new_row(network.case.name, pass_name, name)
                if row["name"] not in done:
                    with _attempt(row, network.device, send):
                        race.enter(name, build)
            for row in race.run(functools.partial(send, "attempt")):
                send("row", row)


def profile_case(case: Case, device: torch.device, rows: dict[str, Row], done: set[str], send: Send) -> None:
    """Builds a whole model again, and sends each of its `rows` that has a wall time with the GPU's time added."""
    timed = {name for name, row in rows.items() if name.startswith(f"{case.name}/") and not results.trouble(row)}
    if not timed:
        return
    torch.cuda.empty_cache()
    network = workload_of(case, device)
    for pass_name in case.passes:
        with timing.on_default_stream(device), network.settings():
            for implementation, build in network.implementations(pass_name).items():
                row = results.new_row(case.name, pass_name, implementation)
                if row["name"] in timed - done:
                    with _attempt(row, device, send):
                        send("row", {**rows[row["name"]], **profiled(build())})


@contextlib.contextmanager
def _attempt(row: Row, device: torch.device, send: Send) -> Iterator[None]:
    """What goes wrong inside is reported in `row`."""
    send("attempt", row)
    try:
        yield
    except Exception as error:
        send("row", _unmeasured(row, error, device))


def explain(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _unmeasured(row: Row, error: Exception, device: torch.device) -> Row:
    """`row` with the reason why it has no time. Raises `error` if it may have left CUDA or a capture broken."""
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return results.skipped(row, "it needs more memory than the device has free")
    if device.type == "cuda" and isinstance(error, RuntimeError) and not isinstance(error, NotImplementedError):
        raise error
    return results.failed(row, explain(error))
