"""Options that several commands have, and their checks."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Iterable

from fatops._files import check_writable, same_file
from fatops.cli import CommandError


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns", type=int, metavar="N", help="the values for each point of a .bin file: KITTI has 4, nuScenes 5"
    )


def check_output(option: str, path: Path, others: Iterable[tuple[str, str | Path | None]]) -> None:
    """Refuses a file that cannot be written, or that is also one of `others`: options, each with its file."""
    for other_option, other in others:
        if other is not None and same_file(path, other):
            raise CommandError(f"{option} {path} would overwrite the file of {other_option}; choose another name")
    try:
        check_writable(path)
    except OSError as error:
        expected = "a file that can be written, in a folder that exists"
        raise CommandError(f"{option} must name {expected}, got {path}: {error.strerror}") from None
