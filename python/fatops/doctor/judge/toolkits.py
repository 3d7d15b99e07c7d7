"""The CUDA toolkit that builds for this machine's GPUs, and the steps to it."""

from __future__ import annotations

import shlex
from typing import Iterable, NamedTuple, Sequence

from fatops.binaries.contents import arch_of
from fatops.binaries.cuda_releases import (
    JETSONS,
    NEWEST,
    TOOLKITS,
    Version,
    capabilities_of,
    dotted,
    driver_release_for,
    toolkit_range,
)
from fatops.binaries.fit import arch_list
from fatops.doctor.judge.problem import remedy, steps
from fatops.doctor.judge.pytorch_builds import choose_build, install_build, no_build
from fatops.doctor.machine import Machine, Nvcc

_FIRST_IN_CONDA = (11, 3)  # Of NVIDIA's channel labels.
_WIDEST = (12, 9)  # It builds for sm_50 to sm_121.
_ARCHIVE = "https://developer.nvidia.com/cuda-toolkit-archive"


class Preparation(NamedTuple):
    """What must come before an extension is built."""

    steps: str
    archs: str | None
    """What `TORCH_CUDA_ARCH_LIST` may hold afterwards."""


def prepare_to_build(machine: Machine) -> Preparation:
    """Leads to a PyTorch that runs on every GPU, and a toolkit that it accepts and that builds for every GPU."""
    torch, capabilities = machine.torch, machine.capabilities
    if torch is None or not capabilities:
        toolkit = get_toolkit(machine, capabilities, torch.cuda if torch else None)
        return Preparation(toolkit, _arch_list(capabilities, (), None))
    build = choose_build(machine, lambda each: bool(_toolkits(capabilities, each.cuda)))
    if build is None:
        # Either no PyTorch can be named, or no toolkit of its major version: the GPUs still decide the toolkit.
        toolkit = get_toolkit(machine, capabilities, torch.cuda if _toolkits(capabilities, torch.cuda) else None)
        return Preparation(steps(no_build(machine), toolkit), _arch_list(capabilities, (), None))
    if build.source == "assumed":
        toolkit = _from_conda(
            "the CUDA toolkit that it names", "$(python -c 'import torch; print(torch.version.cuda)')"
        )
    else:
        toolkit = get_toolkit(machine, capabilities, build.cuda)
    known = torch.known_archs if build.source == "installed" else _archs_in(build.images)
    return Preparation(steps(install_build(machine, build), toolkit), _arch_list(capabilities, (), known))


def get_toolkit(machine: Machine, capabilities: Sequence[int], pytorchs: Version | None, oldest: int = 0) -> str:
    """Leads to one that builds for `capabilities`. Empty if the one in use does.

    Args:
        pytorchs: The CUDA of a PyTorch that must accept it.
        oldest: The least major version.
    """
    candidates = [each for each in _toolkits(capabilities, pytorchs) if each[0] >= oldest]
    driver = machine.driver_cuda or NEWEST

    def suits(nvcc: Nvcc) -> bool:
        if not set(capabilities) <= set(nvcc.capabilities) or nvcc.version[0] < oldest:
            return False
        if pytorchs:
            return agrees(nvcc, pytorchs, capabilities)
        return driver_release_for(nvcc.version) <= driver or all(each[0] > driver[0] for each in candidates)

    def distance(toolkit: Version) -> tuple[int, ...]:
        if pytorchs:
            return (abs(toolkit[1] - pytorchs[1]),)
        # A driver compiles no PTX of a later toolkit, and runs no code at all of a later major version.
        target = min(driver, _WIDEST)
        return toolkit[0] > driver[0], toolkit > driver, abs(toolkit[0] - target[0]), abs(toolkit[1] - target[1])

    if machine.toolchain.nvcc and suits(machine.toolchain.nvcc):
        return ""
    other = next(filter(suits, machine.toolchain.others), None)
    if other:
        return remedy(
            f"Use CUDA {dotted(other.version)}, which is here:", f"export CUDA_HOME={shlex.quote(other.home)}"
        )
    if candidates:
        return install_toolkit(machine, min(candidates, key=distance))
    if all(map(toolkit_range, capabilities)):
        return "No CUDA toolkit builds for all of these GPUs at once: give each its own environment."
    return f"Install the newest CUDA toolkit, from {_ARCHIVE}. This fatops knows none that builds for these GPUs."


def install_toolkit(machine: Machine, toolkit: Version) -> str:
    version = dotted(toolkit)
    home = f"export CUDA_HOME=/usr/local/cuda-{version}"
    if machine.is_jetson:
        return remedy(
            f"Install CUDA {version} from JetPack:", f"sudo apt install cuda-toolkit-{toolkit[0]}-{toolkit[1]}", home
        )
    if toolkit < _FIRST_IN_CONDA:
        return remedy(f"Install CUDA {version}, without its driver, from {_ARCHIVE}. Then:", home)
    return _from_conda(f"CUDA {version}", version)


def _from_conda(name: str, version: str) -> str:
    install = f"conda install -c nvidia/label/cuda-{version}.0 cuda-toolkit"
    return remedy(f"Install {name}. With conda:", install, 'export CUDA_HOME="$CONDA_PREFIX"')


def agrees(nvcc: Nvcc, pytorchs: Version, capabilities: Iterable[int]) -> bool:
    """Another minor version than PyTorch's is right where it builds for a GPU that PyTorch's own does not know."""
    gained = (set(capabilities) - set(capabilities_of(pytorchs))) & set(nvcc.capabilities)
    return nvcc.version == pytorchs or (nvcc.version[0] == pytorchs[0] and bool(gained))


def buildable_arch_list(machine: Machine) -> str | None:
    """What the installed nvcc and PyTorch can build to run on every GPU. None if they cannot."""
    nvcc, torch = machine.toolchain.nvcc, machine.torch
    by_toolkit = nvcc.capabilities if nvcc else capabilities_of(torch.cuda) if torch and torch.cuda else ()
    return _arch_list(machine.capabilities, by_toolkit, torch.known_archs if torch else None)


def _arch_list(capabilities: Sequence[int], by_toolkit: Sequence[int], by_pytorch: Sequence[str] | None) -> str | None:
    """For each GPU, the newest architecture that both know and whose code runs there. None if a GPU has none."""

    def usable(arch: int, capability: int) -> bool:
        known = (not by_toolkit or arch in by_toolkit) and (not by_pytorch or dotted(arch) in by_pytorch)
        return known and (arch == capability or arch not in JETSONS)

    chosen = [max((arch for arch in range(30, each + 1) if usable(arch, each)), default=0) for each in capabilities]
    return arch_list(chosen) if chosen and all(chosen) else None


def _archs_in(images: Iterable[str]) -> list[str]:
    """A PyTorch can build for whatever it was built for."""
    return [dotted(arch_of(image)) for image in images]


def _toolkits(capabilities: Sequence[int], pytorchs: Version | None) -> list[Version]:
    """Those that build for every GPU. PyTorch refuses another major version than its own."""
    if pytorchs and pytorchs > NEWEST:
        # It exists, since PyTorch was built with it. It lacks at least the GPUs that the table has seen dropped.
        dropped = any(last for _, last in filter(None, map(toolkit_range, capabilities)))
        return [] if dropped else [pytorchs]
    same_major = (each for each in TOOLKITS if pytorchs is None or each[0] == pytorchs[0])
    return [each for each in same_major if set(capabilities) <= set(capabilities_of(each))]
