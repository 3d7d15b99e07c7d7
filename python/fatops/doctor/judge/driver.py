"""A driver that is missing or shows no GPU, and the remedies that concern the driver."""

from __future__ import annotations

import shlex
from typing import Iterator

from fatops.binaries.cuda_releases import (
    LAST_DRIVERS,
    NEWEST,
    TOOLKITS,
    Version,
    dotted,
    driver_for,
    driver_release_for,
    last_driver,
)
from fatops.binaries.driver import Driver, Gpu
from fatops.doctor.judge.problem import Problem, remedy, steps
from fatops.doctor.machine import Machine

OLDEST_CAPABILITY = 50
"""Of CUDA 12, and so of fatops and of every driver after 470."""


def problems(machine: Machine) -> Iterator[Problem]:
    driver = machine.driver
    if driver is None:
        yield _missing(machine)
    elif not driver.gpus:
        what = f"The driver shows no GPU ({driver.error or 'it counts none'}), so fatops runs on the CPU."
        yield Problem("no-gpu", what, _wake_gpus(machine, driver))


def install_driver(machine: Machine, release: Version) -> str:
    """One that knows `release` and still drives every GPU. Where there is none, it says which GPUs are lost."""
    if machine.is_jetson:
        return f"Install a JetPack with {_cuda_from(release)}: a Jetson's driver comes with it."
    wanted, last = driver_for(release, machine.capabilities), last_driver(machine.capabilities)
    if last is None:
        return _install(machine, wanted)
    if release <= last.cuda:
        return f"Driver {last.series} is the last for {last.cards}. {_install(machine, wanted, last.series)}"
    lost = [gpu for gpu in machine.gpus if gpu.capability in last.capabilities]
    kept = [gpu.capability for gpu in machine.gpus if gpu not in lost]
    warning = f"Driver {last.series} is the last for {' and '.join(map(str, lost))}, which a later one does not show."
    next_last = last_driver(kept)
    series = next_last.series if next_last and release <= next_last.cuda else None
    return steps(warning, _install(machine, driver_for(release, kept), series))


def too_old(machine: Machine, toolkit: Version) -> str | None:
    """Why the driver cannot run this toolkit's machine code."""
    known = machine.driver_cuda
    if known is None or known >= driver_release_for(toolkit):
        return None
    return f"built with CUDA {dotted(toolkit)}, and the driver knows only CUDA {dotted(known)}"


def use_only(machine: Machine, working: list[Gpu]) -> str:
    """Another remedy where other GPUs work, and nothing where none does."""
    if not working:
        return ""
    # The indices count only the GPUs that are visible already.
    visible = machine.environment.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu.index].strip() if visible else str(gpu.index) for gpu in working]
    sentence = f"Or use only {' and '.join(map(str, working))}:"
    return remedy(sentence, f"export CUDA_VISIBLE_DEVICES={shlex.quote(','.join(names))}")


def _cuda_from(release: Version) -> str:
    return f"CUDA {dotted(release)} or later" if release in TOOLKITS else "a newer CUDA"


def _install(machine: Machine, wanted: str, series: int | None = None) -> str:
    if machine.wsl:
        return remedy(f"Install {wanted} in Windows, never inside WSL. Then, in PowerShell:", "wsl --shutdown")
    place = " on the container's host" if machine.container else ""
    # This package has the closed kernel modules. The open ones start at sm_75.
    command = f"sudo apt install nvidia-driver-{series}" if series else "sudo ubuntu-drivers install"
    return remedy(f"Install {wanted}{place}, and reboot. On Ubuntu:", command)


def _for_old_cards(machine: Machine, newer_than: Version) -> str:
    """Without a driver that shows it, the card's age is not known. Cards that stop before CUDA 11 are left out."""
    dropped = [last for last in reversed(LAST_DRIVERS) if (11, 0) <= last.cuda < newer_than]
    return steps(
        *(
            f"Or, if the GPU is {last.cards}, driver {last.series} is the last for it. "
            + _install(machine, f"driver {last.series}", last.series)
            for last in dropped
        )
    )


def _missing(machine: Machine) -> Problem:
    toolkits = (machine.fatops.toolkit, machine.torch.cuda if machine.torch else None, (12, 0))
    fix = install_driver(machine, driver_release_for(max(each for each in toolkits if each)))
    if machine.has_card or machine.wsl:
        fix = steps(fix, _for_old_cards(machine, NEWEST))
    if machine.container:
        fix = steps(fix, remedy("Start the container with the host's GPUs:", "docker run --gpus all IMAGE"))
    if machine.has_card:
        return Problem("no-driver", "This machine has an NVIDIA GPU but no driver, so fatops runs on the CPU.", fix)
    what = "There is no NVIDIA driver, so fatops runs on the CPU."
    return Problem("no-driver", what, f"If there is no NVIDIA GPU either, nothing needs fixing.\n{fix}")


def _wake_gpus(machine: Machine, driver: Driver) -> str:
    visible, error = machine.environment.get("CUDA_VISIBLE_DEVICES"), driver.error
    if error == "CUDA_ERROR_STUB_LIBRARY":
        return remedy(
            "The toolkit's stub of libcuda was loaded in place of the driver. Take its folder off the search path:",
            'export LD_LIBRARY_PATH="$(echo "$LD_LIBRARY_PATH" | tr : \'\\n\' | grep -v /stubs | paste -sd:)"',
        )
    if error == "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH":
        return remedy("The driver was updated, but its old kernel module is still loaded:", "sudo reboot")
    if visible is not None and error in (None, "CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE"):
        fix = remedy(
            f"CUDA_VISIBLE_DEVICES={visible!r} may hide them. Unless you mean to:", "unset CUDA_VISIBLE_DEVICES"
        )
    else:
        fix = remedy("See what the driver says. If this fails too, reboot, or install a newer driver:", "nvidia-smi")
    return steps(fix, _for_old_cards(machine, driver.cuda))
