"""Where fatops itself cannot use a device."""

from __future__ import annotations

from typing import Iterator

from fatops.binaries.contents import Fatbins
from fatops.binaries.cuda_releases import can_drive, driver_release_for
from fatops.binaries.driver import Gpu
from fatops.binaries.fit import find_fit
from fatops.doctor.judge.driver import OLDEST_CAPABILITY, install_driver, too_old, use_only
from fatops.doctor.judge.problem import Problem, remedy, steps
from fatops.doctor.judge.toolkits import get_toolkit
from fatops.doctor.machine import Machine, Selection

_OLDEST_TOOLKIT = 12  # That builds fatops.
_JIT_SWITCHES = ("CUDA_FORCE_PTX_JIT", "CUDA_DISABLE_PTX_JIT")


def problems(machine: Machine) -> Iterator[Problem]:
    *on_gpus, on_cpu = machine.selected
    if on_cpu.error:
        fix = remedy("Let fatops choose the instruction set:", "unset FATOPS_CPU_ISA")
        yield Problem("fatops-cpu", f"fatops cannot run on the CPU: {on_cpu.error}.", fix)
    for gpu, selection in zip(machine.gpus, on_gpus):
        if selection.error:
            fix = remedy("See whether the GPU is full, or held exclusively by another process:", "nvidia-smi")
            yield Problem("fatops-launch", f"fatops could not launch a kernel on {gpu}: {selection.error}.", fix)
        elif selection.kind == "cpu":
            yield _fallback(machine, gpu, selection)


def _fallback(machine: Machine, gpu: Gpu, selection: Selection) -> Problem:
    library = machine.fatops
    others = use_only(machine, [each for each, chosen in zip(machine.gpus, machine.selected) if chosen.confirmed])
    cannot = f"fatops cannot use {gpu}, and computes on the CPU instead"
    if gpu.capability < OLDEST_CAPABILITY:
        fix = remedy("No build or driver changes that. Keep the arrays on the CPU:", 'export CUDA_VISIBLE_DEVICES=""')
        return Problem("gpu-too-old", f"{cannot}: CUDA 12 starts at sm_{OLDEST_CAPABILITY}.", steps(fix, others))
    rebuild = _rebuild(machine)
    if library.toolkit is None:
        return Problem("fatops-no-image", f"{cannot}: it was built without CUDA.", rebuild)
    fit = find_fit([Fatbins(library.images, library.toolkit)], gpu.capability, machine.driver_cuda)
    if not fit.runs and not fit.needs_driver_for:
        return Problem("fatops-no-image", f"{cannot}: {fit.reason}.", steps(rebuild, others))
    needed = fit.needs_driver_for or driver_release_for(library.toolkit)
    # A driver that drops another GPU is the last resort.
    can_rebuild = can_drive((_OLDEST_TOOLKIT, 0), machine.capabilities)
    fix = rebuild if can_rebuild and not can_drive(needed, machine.capabilities) else install_driver(machine, needed)
    outdated = too_old(machine, library.toolkit)
    if outdated:
        return Problem("driver-too-old", f"{cannot}: it was {outdated}.", fix)
    if fit.needs_driver_for:
        return Problem("driver-too-old-for-ptx", f"{cannot}: {fit.reason}.", steps(fix, others))
    switches = [name for name in _JIT_SWITCHES if machine.environment.get(name) == "1"]
    fix = remedy("Let the driver choose:", f"unset {' '.join(switches)}") if switches else rebuild
    return Problem("fatops-not-loaded", f"{cannot}: {selection.reason}", fix)


def _rebuild(machine: Machine) -> str:
    capabilities = [each for each in machine.capabilities if each >= OLDEST_CAPABILITY]
    archs = ";".join(map(str, capabilities))
    build = remedy(
        "Rebuild it, in a checkout of fatops:",
        f'FATOPS_CUDA_ARCHS="{archs}" python -m pip install --force-reinstall --no-deps .',
    )
    has_every_gpu = machine.processor == "x86_64"  # The aarch64 wheel has five, and needs CUDA 13.
    wheel = "The release wheel has code for every GPU from sm_50 on, and needs no compiler." if has_every_gpu else ""
    return steps(wheel, get_toolkit(machine, capabilities, None, _OLDEST_TOOLKIT), build)
