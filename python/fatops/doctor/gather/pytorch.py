"""Asks PyTorch about itself in a child process, since importing a broken one can crash or hang."""

from __future__ import annotations

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fatops._children import python_child
from fatops.doctor.machine import Extension, Torch

TIMEOUT_SECONDS = 180
_PROBE = Path(__file__).with_name("pytorch_probe.py")


def try_pytorch(extensions: list[Extension]) -> tuple[Torch | None, tuple[Extension, ...]]:
    """PyTorch if it is installed, and the extensions with the errors of loading them beside it."""
    facts, ending = _run_probe([extension.path for extension in extensions if extension.needs_torch])
    errors = facts.get("load_errors", {})
    loaded = tuple(dataclasses.replace(extension, load_error=errors.get(extension.path)) for extension in extensions)
    if facts.get("absent"):
        return None, loaded
    if "version" not in facts:
        return Torch(facts.get("installed"), error=facts.get("error", ending)), loaded
    cuda = re.match(r"(\d+)\.(\d+)", facts["cuda"] or "")
    images = tuple(image for image in facts["images"] if re.fullmatch(r"(sm|compute)_[1-9]\d{1,2}[af]?", image))
    known = tuple(facts["known_archs"]) if facts.get("known_archs") else None
    return Torch(facts["version"], (int(cuda[1]), int(cuda[2])) if cuda else None, images, known), loaded


def _run_probe(libraries: list[str]) -> tuple[dict[str, Any], str]:
    """All that the child said before it ended, and how it ended."""
    request = json.dumps({"path": sys.path, "libraries": libraries}).encode()
    with tempfile.TemporaryFile("w+") as answers:
        arguments, quiet = [str(_PROBE), str(answers.fileno())], subprocess.DEVNULL
        with python_child(arguments, request, pass_fds=[answers.fileno()], stdout=quiet, stderr=quiet) as child:
            try:
                status = child.wait(TIMEOUT_SECONDS)
                ending = f"Python died of signal {-status}" if status < 0 else f"Python exited with status {status}"
            except subprocess.TimeoutExpired:
                ending = f"it had not finished after {TIMEOUT_SECONDS} seconds"
        answers.seek(0)
        return {key: value for line in answers for key, value in json.loads(line).items()}, ending
