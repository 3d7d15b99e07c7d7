"""Describes this machine. Nothing here decides what is a fault."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path

from fatops.binaries.driver import find_driver
from fatops.doctor.gather.extensions import find_extensions
from fatops.doctor.gather.library import describe_library, select_on_cpu, select_on_gpu
from fatops.doctor.gather.pytorch import try_pytorch
from fatops.doctor.gather.toolchain import find_toolchain
from fatops.doctor.machine import Machine

_VARIABLES = (
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "FATOPS_CPU_ISA",
    "FATOPS_FALLBACK",
    "TORCH_CUDA_ARCH_LIST",
)


def describe_machine() -> Machine:
    driver = find_driver()
    torch, extensions = try_pytorch(find_extensions(sys.path))
    return Machine(
        python=sys.version_info[:2],
        fatops=describe_library(),
        selected=(*map(select_on_gpu, driver.gpus if driver else ()), select_on_cpu()),
        driver=driver,
        has_card=has_nvidia_card(Path("/sys/bus/pci/devices")),
        processor=platform.machine(),
        wsl="microsoft" in platform.release().lower(),
        container=any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))),
        torch=torch,
        extensions=extensions,
        toolchain=find_toolchain(),
        environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
    )


def has_nvidia_card(bus: Path) -> bool:
    """NVIDIA's vendor number, and the class of display controllers."""
    try:
        devices = [((each / "vendor").read_text(), (each / "class").read_text()) for each in bus.iterdir()]
    except OSError:
        return False
    return any(vendor.startswith("0x10de") and kind.startswith("0x03") for vendor, kind in devices)
