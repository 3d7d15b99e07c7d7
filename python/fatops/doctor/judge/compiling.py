"""What would stop a build of someone's CUDA extension. fatops itself needs none of this."""

from __future__ import annotations

import os
import re
import shlex
from typing import Iterator

from fatops.binaries.cuda_releases import capabilities_of, dotted, toolkits_for
from fatops.binaries.driver import Gpu
from fatops.binaries.fit import has_image_for
from fatops.doctor.judge.problem import Problem, remedy, steps
from fatops.doctor.judge.pytorch_builds import is_after_table
from fatops.doctor.judge.toolkits import agrees, buildable_arch_list, install_toolkit, prepare_to_build
from fatops.doctor.machine import Machine, Nvcc

PREFIX = "build-"
"""Starts the name of each of these problems."""

# What PyTorch puts in place of the names that TORCH_CUDA_ARCH_LIST may hold.
_NAMED_ARCHS = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0;5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
_ARCH = re.compile(r"(([1-9][0-9]?)\.([0-9])([af]?))(\+PTX)?")


def problems(machine: Machine) -> Iterator[Problem]:
    nvcc = machine.toolchain.nvcc
    yield from _with_nvcc(machine, nvcc) if nvcc else _without_nvcc(machine)
    yield from _unknown_to_pytorch(machine)
    yield from _listed_archs(machine)
    for lock in machine.toolchain.stale_locks:
        what = f"No process here holds {lock}, so the next build of that extension would wait for ever."
        fix = remedy("Unless another machine is building in that folder:", f"rm {shlex.quote(lock)}")
        yield Problem("build-stale-lock", what, fix)


def _without_nvcc(machine: Machine) -> Iterator[Problem]:
    toolchain = machine.toolchain
    variable = next((name for name in ("CUDA_HOME", "CUDA_PATH") if machine.environment.get(name)), None)
    fix = prepare_to_build(machine).steps
    if variable:
        yield Problem("build-cuda-home", f"{variable} is {toolchain.home}, which has no working bin/nvcc.", fix)
    elif machine.gpus:
        what = 'PyTorch would find no nvcc: "CUDA_HOME environment variable is not set", or "nvcc: not found".'
        yield Problem("build-no-nvcc", what, fix)


def _with_nvcc(machine: Machine, nvcc: Nvcc) -> Iterator[Problem]:
    toolchain, name = machine.toolchain, f"nvcc {dotted(nvcc.version)} ({nvcc.path})"
    for gpu in _unlisted_gpus(machine):
        if nvcc.capabilities and gpu.capability not in nvcc.capabilities:
            what = f"{name} does not know {gpu}: \"Unsupported gpu architecture 'compute_{gpu.capability}'\"."
            # A toolkit after the table's last may have dropped a GPU without the table knowing.
            if gpu.capability not in capabilities_of(nvcc.version):
                what += f" That takes {toolkits_for(gpu.capability)}."
            fix = _export_archs(machine, "Build older code, which runs there too:") or prepare_to_build(machine).steps
            yield Problem("build-nvcc-arch", what, fix)
    wanted = machine.torch.cuda if machine.torch else None
    if wanted and not agrees(nvcc, wanted, machine.capabilities):
        effect = "PyTorch warns of a minor version mismatch, which is mostly harmless"
        if wanted[0] != nvcc.version[0]:
            detected = f"The detected CUDA version ({dotted(nvcc.version)})"
            effect = f'"{detected} mismatches the version that was used to compile PyTorch"'
        what = f"{name} differs from PyTorch's CUDA {dotted(wanted)}: {effect}."
        yield Problem("build-cuda-mismatch", what, prepare_to_build(machine).steps)
    if toolchain.gcc and nvcc.newest_gcc and toolchain.gcc > nvcc.newest_gcc:
        newest = nvcc.newest_gcc
        error = f"unsupported GNU version! gcc versions later than {newest} are not supported!"
        what = f'gcc {toolchain.gcc} is too new for {name}: "{error}"'
        commands = f"sudo apt install g++-{newest}", f"export CC=gcc-{newest} CXX=g++-{newest}"
        yield Problem("build-gcc", what, remedy(f"Use gcc {newest}. On Debian or Ubuntu:", *commands))
    if not toolchain.links_cudart:
        what = f'The linker would not find libcudart.so under {toolchain.home}: "cannot find -lcudart".'
        yield Problem("build-cudart", what, _link_cudart(machine, nvcc))


def _unknown_to_pytorch(machine: Machine) -> Iterator[Problem]:
    torch = machine.torch
    if torch is None or torch.cuda is None or torch.known_archs is None:
        return
    for gpu in _unlisted_gpus(machine):
        arch = dotted(gpu.capability)
        if arch not in torch.known_archs:
            what = f"PyTorch {torch.version} cannot build for {gpu} by name: {_unknown_arch(arch)}."
            fix = _export_archs(machine, "Build older code, which runs there too:") or _prepare_and_list(machine)
            yield Problem("build-unknown-arch", what, fix)


def _listed_archs(machine: Machine) -> Iterator[Problem]:
    text, words = machine.environment.get("TORCH_CUDA_ARCH_LIST"), _listed_words(machine)
    # A later PyTorch may have names for later GPUs.
    if not words or (is_after_table(machine) and any(word[:1].isupper() for word in words)):
        return
    fix = _export_archs(machine, "List this machine's GPUs:") or remedy(
        "Leave it to PyTorch:", "unset TORCH_CUDA_ARCH_LIST"
    )
    known, nvcc = machine.torch.known_archs if machine.torch else None, machine.toolchain.nvcc
    setting = f"TORCH_CUDA_ARCH_LIST={text!r}"
    for word in words:
        arch = _ARCH.fullmatch(word)
        if arch is None or (known is not None and arch[1] not in known):
            yield Problem("build-unknown-arch", f"{setting} gives {_unknown_arch(word)}.", fix)
            return
        number = arch[2] + arch[3]
        if nvcc and nvcc.capabilities and int(number) not in nvcc.capabilities:
            what = (
                f"{setting} gives \"Unsupported gpu architecture 'compute_{number}'\" in nvcc {dotted(nvcc.version)}."
            )
            yield Problem("build-nvcc-arch", what, fix)
    for gpu in _unlisted_gpus(machine):
        what = f'{setting} leaves out {gpu}, where what it builds fails with "no kernel image is available".'
        yield Problem("build-arch-list", what, fix)


def _listed_words(machine: Machine) -> list[str]:
    """Empty if PyTorch is left to build for each GPU by its own name."""
    text = machine.environment.get("TORCH_CUDA_ARCH_LIST", "")
    if text in ("", "native"):
        return []
    return ";".join(_NAMED_ARCHS.get(word, word) for word in re.split("[; ]", text)).split(";")


def _unlisted_gpus(machine: Machine) -> list[Gpu]:
    """Those for which `TORCH_CUDA_ARCH_LIST` asks for no code. The compilers need not know the others by name."""
    images = [
        f"{prefix}_{arch[2]}{arch[3]}{arch[4]}"
        for arch in filter(None, map(_ARCH.fullmatch, _listed_words(machine)))
        for prefix in (["sm", "compute"] if arch[5] else ["sm"])
    ]
    return [gpu for gpu in machine.gpus if not has_image_for(images, gpu.capability)]


def _unknown_arch(arch: str) -> str:
    return f'"Unknown CUDA arch ({arch}) or GPU not supported"'


def _export_archs(machine: Machine, sentence: str) -> str | None:
    archs = buildable_arch_list(machine)
    return archs and remedy(sentence, f'export TORCH_CUDA_ARCH_LIST="{archs}"')


def _prepare_and_list(machine: Machine) -> str:
    first, archs = prepare_to_build(machine)
    return steps(first, remedy("List the GPUs:", f'export TORCH_CUDA_ARCH_LIST="{archs}"') if archs else "")


def _link_cudart(machine: Machine, nvcc: Nvcc) -> str:
    found = machine.toolchain.cudart_elsewhere
    if found is None:
        return prepare_to_build(machine).steps or install_toolkit(machine, nvcc.version)
    folder, name = os.path.split(found)
    link = (
        []
        if name == "libcudart.so"
        else [f"ln -sf {shlex.quote(name)} {shlex.quote(os.path.join(folder, 'libcudart.so'))}"]
    )
    search = f"export LIBRARY_PATH={shlex.quote(folder)}${{LIBRARY_PATH:+:$LIBRARY_PATH}}"
    return remedy(f"Show it {found}:", *link, search)
