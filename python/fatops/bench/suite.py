"""Runs the cases in a child process, and replaces it when it dies.

An illegal memory access or a failed capture makes CUDA useless for the rest of a process, and a peer may crash
outright. Either then costs one row, not the run. The child sends pairs (kind, content):

- "refused", why nothing can be measured.
- "context", the machine's description, followed by "cases", how many there are.
- "case", (its index, its rows for fatops): the child is preparing it.
- "attempt", a row: the child is measuring it.
- "row", a finished row. A whole model's rows come twice on a GPU, the second time with the GPU's time.
- "finished", after a case, and "end", after the last.
- "fatal", why the child is about to give up.
"""

from __future__ import annotations

import functools
import os
import pickle
import re
import signal
import sys
from typing import IO, Any, Iterator, NamedTuple, Sequence

from fatops._children import python_child
from fatops.bench import results
from fatops.bench.cases import Cloud, cases_of, networks_of
from fatops.bench.results import OURS, Row

_START = "import sys; sys.path[:] = sys.argv[2:]; from fatops.bench import suite; suite.serve(int(sys.argv[1]))"


class SuiteError(Exception):
    """Nothing could be measured."""


class Request(NamedTuple):
    device: str | None
    quick: bool
    pattern: str
    """A regular expression that a case's name must contain."""
    clouds: Sequence[Cloud]
    networks: bool
    """Whether to time whole models in place of operators."""


class Progress(NamedTuple):
    """How far a run is, so that a new child can carry on."""

    context: dict[str, Any]
    first_case: int
    done: set[str]
    """The names of the rows of that case that are finished."""
    rows: dict[str, Row]
    """Every finished row, by name."""


def run_suite(request: Request) -> Iterator[tuple[str, Any]]:
    """Yields ("context", dict) and ("cases", count) once, then ("case", rows) for each case."""
    progress = Progress({}, 0, set(), {})
    rows: list[Row] = []
    while True:
        pending: list[Row] = []
        preparing = False
        for kind, content in _messages(request, progress):
            if kind == "refused" or (kind == "fatal" and not progress.context):
                raise SuiteError(content)
            if kind == "context":
                progress = progress._replace(context=content)
            if kind in ("context", "cases"):
                yield kind, content
            elif kind == "case":
                progress, pending, preparing = progress._replace(first_case=content[0]), content[1], True
            elif kind == "attempt":
                pending, preparing = [content], False
            elif kind == "row":
                rows.append(content)
                progress.done.add(content["name"])
            elif kind == "finished":
                yield "case", rows
                rows, pending, preparing, progress = [], [], False, _after_case(progress, rows)
            elif kind == "end":
                return
            else:
                pending = [row for row in pending if row["name"] not in progress.done]
                if not pending and not preparing:
                    raise SuiteError(content)
                rows += [results.failed(row, content) for row in pending]
                progress.done.update(row["name"] for row in pending)
        if preparing:
            yield "case", rows
            rows, progress = [], _after_case(progress, rows)


def _after_case(progress: Progress, rows: list[Row]) -> Progress:
    finished = {**progress.rows, **{row["name"]: row for row in rows}}
    return progress._replace(first_case=progress.first_case + 1, done=set(), rows=finished)


def _messages(request: Request, progress: Progress) -> Iterator[tuple[str, Any]]:
    """What one child sends. The last message is "end", "refused" or "fatal"."""
    reader, writer = os.pipe()
    arguments = ["-c", _START, str(writer), *map(str, sys.path)]
    task = pickle.dumps((request, progress))
    with open(reader, "rb") as receiver, python_child(arguments, task, pass_fds=[writer]) as child:
        os.close(writer)
        try:
            kind = ""
            while kind not in ("end", "refused", "fatal"):
                kind, content = pickle.load(receiver)
                yield kind, content
        except (EOFError, pickle.UnpicklingError):
            status = child.wait()
            cause = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            yield "fatal", f"the measuring process ended with {cause}"


def serve(descriptor: int) -> None:
    """The child's program. It reports through that pipe."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # With the parent gone, there is nobody to show a traceback to.
    os.set_inheritable(descriptor, False)
    request, progress = pickle.load(sys.stdin.buffer)
    with open(descriptor, "wb") as sender:
        _measure(request, progress, sender)


def _measure(request: Request, progress: Progress, sender: IO[bytes]) -> None:
    from fatops.bench import machine, worker

    def send(kind: str, content: Any = None) -> None:
        if kind == "row":
            progress.rows[content["name"]] = content
        pickle.dump((kind, content), sender)
        sender.flush()

    try:
        device = worker.open_device(request.device)
        suite = "quick" if request.quick else "gpu" if device.type == "cuda" else "cpu"
        every = (networks_of if request.networks else cases_of)(suite, request.clouds)
        cases = [case for case in every if re.search(request.pattern, case.name)]
        if not cases:
            send("refused", f"no case of the {suite} suite matches {request.pattern!r}")
            return
        context = progress.context or machine.describe(device, request.quick, request.networks)
        jobs = [functools.partial(worker.run_case, case, device, context) for case in cases]
        if request.networks and device.type == "cuda":
            # Once the profiler has run, every launch takes microseconds longer. So all the wall times come first.
            jobs += [functools.partial(worker.profile_case, case, device, progress.rows) for case in cases]
        if not progress.context:
            send("context", context)
            send("cases", len(jobs))
        for index in range(progress.first_case, len(jobs)):
            case = cases[index % len(cases)]
            send("case", (index, [results.new_row(case.name, pass_name, OURS) for pass_name in case.passes]))
            jobs[index](progress.done if index == progress.first_case else set(), send)
            send("finished")
        send("end")
    except worker.UnusableDeviceError as error:
        send("refused", str(error))
    except Exception as error:
        send("fatal", worker.explain(error))
