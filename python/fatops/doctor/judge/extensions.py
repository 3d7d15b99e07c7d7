"""Installed extensions that do not load, or lack a GPU's image."""

from __future__ import annotations

import re
from typing import Iterator

from fatops.binaries.cuda_releases import can_drive
from fatops.binaries.fit import find_fit
from fatops.doctor.judge.driver import install_driver
from fatops.doctor.judge.problem import Problem, cannot_run, remedy, steps
from fatops.doctor.judge.pytorch_builds import install_pytorch
from fatops.doctor.judge.toolkits import Preparation, buildable_arch_list, prepare_to_build
from fatops.doctor.machine import Extension, Machine
from fatops.dropin._names import AMEND, ENTRIES, FALLBACK, REPLACE, Entry

# These tell that it was built for another PyTorch.
_PYTORCHS_LIBRARY = re.compile(r"\b(lib(?:c10|torch(?=[_.])|caffe2|cu(?:dart|blas|sparse|dnn))[\w.]*): cannot open")
_PYTORCHS_SYMBOL = re.compile(
    r"undefined symbol: (_Z\w*?(?:2at|3c10|5torch|6caffe2|8pybind11)\w*|(?:TH|aoti_|torch_|_*cuda)\w+)"
)
_ANY_LIBRARY = re.compile(r"(\S+): cannot open shared object file")
_CPP_RUNTIME = re.compile(r"GLIBCXX_|CXXABI_|undefined symbol: _Z[A-Z]*St")


def problems(machine: Machine) -> Iterator[Problem]:
    for extension in machine.extensions:
        dropin = _dropin_for(extension.module)
        if dropin and dropin.how == REPLACE and machine.fatops.dropins_enabled:
            continue
        for name, what, fix in _faults(machine, extension):
            yield Problem(name, f"{extension.module} ({extension.path}) {what}", _with_dropin(machine, dropin, fix))


def _faults(machine: Machine, extension: Extension) -> Iterator[Problem]:
    if extension.needs_torch and machine.torch is None:
        yield Problem("extension-library", "needs PyTorch, which is not installed.", install_pytorch(machine))
        return
    if extension.load_error:
        yield _load_fault(machine, extension, extension.load_error)
    for gpu in machine.gpus:
        fit = find_fit(extension.fatbins, gpu.capability, machine.driver_cuda)
        if fit.needs_driver_for:
            drivable = can_drive(fit.needs_driver_for, machine.capabilities)
            fix = install_driver(machine, fit.needs_driver_for) if drivable else _rebuild(machine)
            yield Problem("driver-too-old-for-ptx", cannot_run(gpu, fit), fix)
        elif not fit.runs:
            yield Problem("extension-no-image", cannot_run(gpu, fit), _rebuild(machine))


def _load_fault(machine: Machine, extension: Extension, error: str) -> Problem:
    """The patterns only sharpen the advice. A rebuild links against what is here, so it answers any error."""
    rebuild, version = _rebuild(machine), machine.torch and machine.torch.version
    library, symbol = _PYTORCHS_LIBRARY.search(error), _PYTORCHS_SYMBOL.search(error)
    if library:
        what = f'needs a library that PyTorch {version} lacks: "{library[1]}: cannot open shared object file".'
        on_cpu_build = machine.torch is not None and machine.torch.cuda is None
        in_any_cuda_build = library[1] in ("libc10_cuda.so", "libtorch_cuda.so")
        return Problem(
            "extension-library", what, install_pytorch(machine) if on_cpu_build and in_any_cuda_build else rebuild
        )
    if symbol:
        return Problem("extension-symbol", f'was built for another PyTorch than {version}: "{symbol[0]}".', rebuild)
    what = f'does not load: "{error}".'
    if _dropin_for(extension.module) is None:
        package = extension.module.partition(".")[0]
        what += f" If `import {package}` works, its package supplies what is missing or does without it."
    other = _ANY_LIBRARY.search(error)
    if other:
        rebuild += f"\nOr install the package that has {other[1]}, or add its folder to LD_LIBRARY_PATH."
    elif _CPP_RUNTIME.search(error):
        newer = "conda install -c conda-forge libstdcxx-ng"
        rebuild += "\n" + remedy("Or load a libstdc++ as new as the compiler that built it. With conda:", newer)
    return Problem("extension-load", what, rebuild)


def _rebuild(machine: Machine) -> str:
    """With the tools that are here if they can build code that runs, and otherwise after getting others."""
    nvcc, torch, archs = machine.toolchain.nvcc, machine.torch, buildable_arch_list(machine)
    if torch and torch.cuda is None and not machine.gpus:
        first = Preparation("", None)
    elif nvcc and torch and torch.cuda and nvcc.version[0] == torch.cuda[0] and archs:
        first = Preparation("", archs)
    else:
        first = prepare_to_build(machine)
    setting = f'TORCH_CUDA_ARCH_LIST="{first.archs}" ' if first.archs else ""
    build = remedy(
        "Rebuild it against the installed PyTorch, in its source folder with any build/ deleted:",
        f"{setting}python -m pip install --force-reinstall --no-deps --no-build-isolation .",
    )
    return steps(first.steps, build)


def _dropin_for(module: str) -> Entry | None:
    """A package that is replaced takes its extensions with it."""
    parts = module.split(".")
    names = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
    # The others answer only in some folders, or leave the original's extension to load.
    certain = [entry for entry in ENTRIES if entry.how not in (AMEND, FALLBACK) and not entry.marker_files]
    certain = [entry for entry in certain if entry.stand_in != "no_operators"]
    return next((entry for name in names for entry in certain if entry.matches(name)), None)


def _with_dropin(machine: Machine, dropin: Entry | None, fix: str) -> str:
    if dropin is None:
        return fix
    how = "with no compiler. Use `fatops run SCRIPT`, or once:"
    if dropin.how == REPLACE:
        return steps(remedy(f"A drop-in replaces it, {how}", "fatops enable"), f"Or keep the original. {fix}")
    offer = remedy(f"A drop-in replaces the operators that fatops has, {how}", "fatops enable")
    if machine.fatops.dropins_enabled:
        offer = "The drop-in already replaces the operators that fatops has."
    return steps(offer, f"Its other operators need the original. {fix}")
