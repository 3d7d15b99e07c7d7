"""What a release promises on each processor. `./dev aarch64 run pytest tests/release` checks the Arm one."""

import os
from typing import NamedTuple


class Target(NamedTuple):
    machine: str
    glibc: int  # The minor version.
    tags: set
    images: list


X86_64 = Target(
    "x86_64",
    17,
    {"manylinux_2_17_x86_64", "manylinux2014_x86_64"},
    [*(f"sm_{arch}" for arch in (50, 52, 60, 61, 70, 75, 80, 86, 89, "90a", 100, 120)), "compute_80", "compute_120"],
)
AARCH64 = Target(
    "aarch64", 28, {"manylinux_2_28_aarch64"}, [*(f"sm_{arch}" for arch in (87, "90a", 100, 110, 120)), "compute_120"]
)
IS_CROSS = os.environ.get("FATOPS_TARGET") == "aarch64"
TARGET = AARCH64 if IS_CROSS else X86_64
EMULATOR = [os.environ["FATOPS_EMULATOR"]] if IS_CROSS else []
