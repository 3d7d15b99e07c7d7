"""PyTorch's official x86-64 Linux builds, from the two matrices in its RELEASE.md, and the one that a machine needs."""

from __future__ import annotations

import re
from typing import Callable, Iterator, NamedTuple

from fatops.binaries.contents import Fatbins, arch_of
from fatops.binaries.cuda_releases import Version, can_drive, dotted, driver_release_for
from fatops.binaries.fit import find_fit, has_image_for
from fatops.doctor.judge.driver import OLDEST_CAPABILITY, install_driver
from fatops.doctor.judge.problem import remedy, steps
from fatops.doctor.machine import Machine

# Release: the minor versions of its first and last Python 3, and its CUDA builds.
_RELEASES = {
    (1, 12): (7, 10, (113, 116)),
    (1, 13): (7, 10, (116, 117)),
    (2, 0): (8, 11, (117, 118)),
    (2, 1): (8, 11, (118, 121)),
    (2, 2): (8, 12, (118, 121)),
    (2, 3): (8, 12, (118, 121)),
    (2, 4): (8, 12, (118, 121, 124)),
    (2, 5): (9, 13, (118, 121, 124)),
    (2, 6): (9, 13, (118, 124, 126)),
    (2, 7): (9, 13, (118, 126, 128)),
    (2, 8): (9, 13, (126, 128)),
    (2, 9): (10, 14, (126, 128, 130)),
    (2, 10): (10, 14, (126, 128, 130)),
    (2, 11): (10, 14, (126, 128, 130)),
    (2, 12): (10, 14, (126, 130)),
    (2, 13): (10, 15, (126, 130)),
    (2, 14): (10, 15, (126, 130, 132)),
}

# From this CUDA on: the machine code that every release's build holds.
_ARCHS = {
    113: (37, 50, 60, 70, 75, 80, 86),
    118: (37, 50, 60, 70, 75, 80, 86, 90),
    121: (50, 60, 70, 75, 80, 86, 90),
    128: (75, 80, 86, 90, 100, 120),
}

_NEWEST = max(_RELEASES)
_PIP = "python -m pip install --force-reinstall"
_INDEX = "https://pytorch.org/get-started/"


class Build(NamedTuple):
    release: Version
    pythons: range
    cuda: Version
    images: tuple[str, ...]
    source: str = "table"
    """Or "installed"; or "assumed" for the default build of a release after the table, taken to be like its last."""


def install_pytorch(machine: Machine) -> str:
    """Leads to a PyTorch that runs on every GPU. A downgrade comes only as a second way, or as the only one."""
    build = choose_build(machine)
    if build is None:
        return no_build(machine)
    if _needed_driver(machine, build) and build.source != "assumed":
        other = choose_build(machine, lambda each: not _needed_driver(machine, each))
        if other:
            return steps(install_build(machine, build), f"Or keep the driver. {install_build(machine, other)}")
    return install_build(machine, build)


def choose_build(machine: Machine, wanted: Callable[[Build], bool] = lambda build: True) -> Build | None:
    """The build that serves every GPU with no downgrade, and the least change: to the driver, Python, then PyTorch."""
    installed = _installed_release(machine)
    releases = sorted({*_RELEASES, installed or _NEWEST})

    def change(build: Build) -> tuple[int, ...]:
        return (
            installed is not None and build.release < installed,
            _needed_driver(machine, build) is not None,
            machine.python[1] not in build.pythons,
            build.source != "installed",
            abs(releases.index(build.release) - releases.index(installed or _NEWEST)),
            -build.cuda[0],
            -build.cuda[1],
        )

    usable = (build for build in _candidates(machine) if _serves(machine, build) and wanted(build))
    return min(usable, key=change, default=None)


def install_build(machine: Machine, build: Build) -> str:
    """Empty if it is installed, and the driver suits it."""
    needed = _needed_driver(machine, build)
    driver = install_driver(machine, needed) if needed else ""
    if build.source == "installed":
        return driver
    release = dotted(build.release)
    command = f'{_PIP} "torch=={release}.*" torchvision'
    if build.source == "assumed":
        sentence = (
            f"PyTorch {release} is newer than this fatops, which cannot tell what its builds hold. Install the default"
            f" one, which has CUDA, and run `fatops doctor` again; {_INDEX} lists the others:"
        )
        return steps(driver, remedy(sentence, command))
    index = f"cu{build.cuda[0]}{build.cuda[1]}"
    commands = [f"{command} --index-url https://download.pytorch.org/whl/{index}"]
    sentence = f"PyTorch {release} for CUDA {dotted(build.cuda)} would run here"
    if not machine.gpus:
        sentence = f"PyTorch {release} for CUDA {dotted(build.cuda)} runs from {build.images[0]} to {build.images[-1]}"
    if build.release < (_installed_release(machine) or build.release):
        sentence = f"This takes a downgrade, unless {_INDEX} has a later build for this machine. {sentence}"
    if machine.python[1] not in build.pythons:
        python = min(build.pythons, key=lambda minor: abs(minor - machine.python[1]))
        sentence += f", under Python 3.{python}"
        commands.insert(0, f"conda create -y -n {index} python=3.{python} && conda activate {index}")
    return steps(driver, remedy(sentence + ":", *commands))


def no_build(machine: Machine) -> str:
    """The remedy where `choose_build` finds none."""
    if machine.is_jetson:
        return "Install NVIDIA's build of PyTorch for this Jetson's JetPack. Other builds may not run here."
    if machine.processor != "x86_64":
        return f"Install a build of PyTorch for {machine.processor} and these GPUs, from {_INDEX}."
    unserved = [
        each for each in machine.capabilities if not any(has_image_for(build.images, each) for build in _table())
    ]
    if not unserved:
        return "No official build supports all of these GPUs at once: give each its own environment."
    if unserved[0] < OLDEST_CAPABILITY:
        sentence = f"No official build of PyTorch 1.12 or later runs on sm_{unserved[0]}."
        return (
            sentence if len(machine.gpus) > 1 else remedy(f"{sentence} Use the CPU:", 'export CUDA_VISIBLE_DEVICES=""')
        )
    return remedy(
        f"No build that this fatops knows has machine code for sm_{unserved[0]}. Try the newest:",
        f"{_PIP} --upgrade torch torchvision",
    )


def is_after_table(machine: Machine) -> bool:
    """Whether the installed PyTorch is newer than any that this fatops knows."""
    return (_installed_release(machine) or _NEWEST) > _NEWEST


def _installed_release(machine: Machine) -> Version | None:
    release = re.match(r"(\d+)\.(\d+)", (machine.torch and machine.torch.version) or "")
    return (int(release[1]), int(release[2])) if release else None


def _table() -> Iterator[Build]:
    for release, (first_python, last_python, cudas) in _RELEASES.items():
        for cuda in cudas:
            images = tuple(f"sm_{arch}" for arch in _ARCHS[max(since for since in _ARCHS if since <= cuda)])
            yield Build(release, range(first_python, last_python + 1), divmod(cuda, 10), images)


def _candidates(machine: Machine) -> Iterator[Build]:
    torch, release = machine.torch, _installed_release(machine)
    this_python = range(machine.python[1], machine.python[1] + 1)
    if torch and torch.cuda and release:
        installed = Build(release, this_python, torch.cuda, torch.images, "installed")
        yield installed
        # Of a later release no other build is known, so it is the driver that must change.
        if release > _NEWEST and _serves(machine, installed):
            return
    if machine.is_jetson or machine.processor != "x86_64":
        return
    builds = list(_table())
    yield from builds
    if release and release > _NEWEST and not _has_dropped_a_gpu(machine):
        yield builds[-1]._replace(release=release, pythons=this_python, source="assumed")


def _has_dropped_a_gpu(machine: Machine) -> bool:
    """Whether the installed PyTorch starts above some GPU. Its default build is no likelier to hold old code."""
    images = machine.torch.images if machine.torch else ()
    return bool(images) and any(capability < min(map(arch_of, images)) for capability in machine.capabilities)


def _serves(machine: Machine, build: Build) -> bool:
    """A PyTorch that does not list its images is given the benefit of the doubt."""
    fits = not build.images or all(has_image_for(build.images, each) for each in machine.capabilities)
    return fits and can_drive(_driver_release(machine, build), machine.capabilities)


def _driver_release(machine: Machine, build: Build) -> Version:
    """What a driver must know to run the build on every GPU."""
    oldest = driver_release_for(build.cuda)
    fits = (find_fit([Fatbins(build.images, build.cuda)], each, oldest) for each in machine.capabilities)
    return max([oldest, *(fit.needs_driver_for for fit in fits if fit.needs_driver_for)])


def _needed_driver(machine: Machine, build: Build) -> Version | None:
    """None if the driver will do. A driver that is missing is a problem of its own."""
    needed = _driver_release(machine, build)
    return needed if machine.driver_cuda and machine.driver_cuda < needed else None
