"""A PyTorch that does not import, or cannot use a GPU."""

from __future__ import annotations

from typing import Iterator

from fatops.binaries.contents import Fatbins
from fatops.binaries.fit import find_fit
from fatops.doctor.judge.driver import too_old, use_only
from fatops.doctor.judge.problem import Problem, cannot_run, steps
from fatops.doctor.judge.pytorch_builds import install_pytorch
from fatops.doctor.machine import Machine

_BEYOND_US = "fatops cannot fix PyTorch's own kernels."


def problems(machine: Machine) -> Iterator[Problem]:
    torch = machine.torch
    if torch is None:
        return
    if torch.error:
        what = f"`import torch` fails: {torch.error}. fatops still works on NumPy and CuPy arrays."
        yield Problem("pytorch-broken", what, install_pytorch(machine))
        return
    name = f"PyTorch {torch.version}"
    if torch.cuda is None:
        if machine.gpus or machine.has_card:
            what = f'{name} is a CPU build: it says "Torch not compiled with CUDA enabled". {_BEYOND_US}'
            yield Problem("pytorch-cpu-build", what, install_pytorch(machine))
        return
    outdated = too_old(machine, torch.cuda)
    if outdated and machine.gpus:
        what = f'{name} was {outdated}: it says "The NVIDIA driver on your system is too old". {_BEYOND_US}'
        yield Problem("pytorch-driver-too-old", what, install_pytorch(machine))
        return
    if not torch.images:
        return
    fits = {
        gpu: find_fit([Fatbins(torch.images, torch.cuda)], gpu.capability, machine.driver_cuda) for gpu in machine.gpus
    }
    others = use_only(machine, [gpu for gpu, fit in fits.items() if fit.runs])
    for gpu, fit in fits.items():
        if fit.runs:
            continue
        what, fix = f"{name} {cannot_run(gpu, fit)} {_BEYOND_US}", steps(install_pytorch(machine), others)
        if fit.needs_driver_for:
            yield Problem("driver-too-old-for-ptx", what, fix)
        else:
            yield Problem("pytorch-no-image", what, fix)
