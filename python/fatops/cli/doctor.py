"""`fatops doctor`: what is here, what will run, what will fail, and how to fix it."""

from __future__ import annotations

import argparse
import dataclasses
import json
import textwrap
from typing import Iterator

from fatops.binaries.cuda_releases import dotted
from fatops.doctor.gather import describe_machine
from fatops.doctor.judge import compiling, fatops_can_run, find_problems
from fatops.doctor.judge.problem import Problem
from fatops.doctor.machine import Machine

_WIDTH = 110
_LABEL_WIDTH = 12


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.epilog = "The exit status is 0 when fatops itself can run, whatever else is found."


def run(arguments: argparse.Namespace) -> int:
    machine = describe_machine()
    problems = find_problems(machine)
    if arguments.json:
        print(json.dumps({**dataclasses.asdict(machine), "problems": [each._asdict() for each in problems]}, indent=2))
    else:
        print(as_text(machine, problems))
    return 0 if fatops_can_run(machine) else 1


def as_text(machine: Machine, problems: list[Problem]) -> str:
    blocks = ["\n".join(_wrapped(text, f"{label:{_LABEL_WIDTH}}") for label, text in _facts(machine))]
    to_build = [problem for problem in problems if problem.name.startswith(compiling.PREFIX)]
    to_run = [problem for problem in problems if problem not in to_build]
    blocks += ["Problems:", *map(_paragraph, to_run)] if to_run else ["Found no problem with installed code."]
    if to_build:
        blocks += ["Only if you compile CUDA extensions, which fatops does not need:", *map(_paragraph, to_build)]
    # A path may hold bytes of no encoding.
    return "\n\n".join(blocks).encode(errors="backslashreplace").decode()


def _facts(machine: Machine) -> Iterator[tuple[str, str]]:
    library, driver, nvcc = machine.fatops, machine.driver, machine.toolchain.nvcc
    built = f"CUDA {dotted(library.toolkit)}: {' '.join(library.images)}" if library.toolkit else "built without CUDA"
    yield "fatops", f"{library.version}, {built}"
    yield "Python", dotted(machine.python) + (" on WSL" if machine.wsl else "")
    yield "driver", f"{driver.release or 'release unknown'}, for CUDA {dotted(driver.cuda)}" if driver else "none"
    names = {gpu.device: f"{gpu.name}, sm_{gpu.capability}: " for gpu in machine.gpus}
    for each in machine.selected:
        runs = "fatops cannot run" if each.error else f"fatops runs {each.image}"
        if each.kind == "cpu" and each.device in names:
            runs += " on the CPU"
        yield each.device, names.get(each.device, "") + runs + (", confirmed by a launch" if each.confirmed else "")
        yield "", f"({each.reason})"
    yield "PyTorch", _pytorch(machine)
    yield "extensions", ", ".join(extension.module for extension in machine.extensions) or "none"
    yield "drop-ins", "on" if library.dropins_enabled else "off"
    yield "nvcc", f"{dotted(nvcc.version)} ({nvcc.path})" if nvcc else "none"


def _pytorch(machine: Machine) -> str:
    torch = machine.torch
    if torch is None or torch.error:
        return "cannot be imported" if torch else "not installed"
    return f"{torch.version}, " + (f"CUDA {dotted(torch.cuda)}: {' '.join(torch.images)}" if torch.cuda else "no CUDA")


def _paragraph(problem: Problem) -> str:
    """Commands are never wrapped, so that they can be pasted."""
    fix = [f"  {line}" if line.startswith(" ") else _wrapped(line, "  ") for line in problem.fix.splitlines()]
    return "\n".join([_wrapped(f"{problem.what} [{problem.name}]", "* "), *fix])


def _wrapped(text: str, label: str) -> str:
    indent = " " * len(label)
    return textwrap.fill(
        text, _WIDTH, initial_indent=label, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
