"""The child process that measures. See `fatops.bench.suite` for what it tells its parent."""

from __future__ import annotations

import importlib
import re
from typing import Any, Callable

import torch

import fatops
from fatops.bench import results
from fatops.bench.cases import FAMILIES, Case
from fatops.bench.measure import Measurer, WrongAnswerError
from fatops.bench.results import OURS, Row
from fatops.bench.workload import Workload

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
    # first used. So all the work is done on one other stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    return device


def workload_of(case: Case, device: torch.device) -> Workload:
    module, name = FAMILIES[case.family]["workload"].split(".")
    return getattr(importlib.import_module(f"fatops.bench.{module}"), name)(case, device)


def run_case(case: Case, device: torch.device, context: dict[str, Any], done: set[str], send: Send) -> None:
    """Sends the rows of `case` that are not `done`. Raises what leaves this process unfit for more work."""
    if case.cloud is not None and case.cloud.coordinates is None:
        for pass_name in case.passes:
            send("row", results.skipped(results.new_row(case.name, pass_name, OURS), case.cloud.why_absent))
        return
    if device.type == "cuda":
        torch.cuda.empty_cache()  # The pools of the last case's graphs.
    try:
        measurer = Measurer(workload_of(case, device), context)
    except Exception as error:
        for pass_name in case.passes:
            send("row", _unmeasured(results.new_row(case.name, pass_name, OURS), error, device))
        return
    for implementation in measurer.workload.implementations():
        for pass_name in case.passes:
            row = results.new_row(case.name, pass_name, implementation.name)
            if row["name"] in done:
                continue
            send("attempt", row)
            try:
                row = measurer.measure(implementation, pass_name)
            except Exception as error:
                row = _unmeasured(row, error, device)
            send("row", row)


def explain(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _unmeasured(row: Row, error: Exception, device: torch.device) -> Row:
    """`row` with the reason why it has no time. Raises `error` if it may have left CUDA or a capture broken."""
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return results.skipped(row, "it needs more memory than the device has free")
    if device.type == "cuda" and not isinstance(error, (WrongAnswerError, ImportError)):
        raise error
    return results.failed(row, explain(error))
