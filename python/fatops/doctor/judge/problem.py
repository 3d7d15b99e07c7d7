"""A fault and its remedy."""

from __future__ import annotations

from typing import NamedTuple

from fatops.binaries.driver import Gpu
from fatops.binaries.fit import Fit


class Problem(NamedTuple):
    name: str
    """A stable name for the kind of fault, which docs/troubleshooting.md lists."""
    what: str
    fix: str
    """Sentences, and commands to paste on indented lines of their own. A line that starts with "Or" is another way."""


def cannot_run(gpu: Gpu, fit: Fit) -> str:
    """Ends a sentence that starts with a binary's name."""
    if fit.needs_driver_for:
        return f"cannot run on {gpu}: {fit.reason}."
    cannot, fails = ("may not", "may fail") if fit.uncertain else ("cannot", "fails")
    error = "no kernel image is available for execution on the device"
    return f'{cannot} run on {gpu}: {fit.reason}. It {fails} with "{error}".'


def remedy(sentence: str, *commands: str) -> str:
    return "\n    ".join([sentence, *commands])


def steps(*remedies: str) -> str:
    """One after another, leaving out the empty ones."""
    return "\n".join(filter(None, remedies))
