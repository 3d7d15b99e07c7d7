"""The compilers and the cache that PyTorch's extension builder would use, looked for in the places where it looks."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from fatops.binaries.cuda_releases import capabilities_of
from fatops.doctor.machine import Nvcc, Toolchain

_DEFAULT_HOME = "/usr/local/cuda"


def find_toolchain() -> Toolchain:
    on_path = shutil.which("nvcc")
    usual = [os.path.dirname(os.path.dirname(on_path))] if on_path else []
    usual += filter(os.path.exists, [_DEFAULT_HOME])
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or next(iter(usual), None)
    nvcc = _nvcc_in(home) if home else None
    folders = dict.fromkeys([*usual, sys.prefix, *sorted(glob.glob(f"{_DEFAULT_HOME}-*"), reverse=True)])
    others = tuple(filter(None, (_nvcc_in(folder) for folder in folders if folder != home)))
    if home is None or nvcc is None:
        return Toolchain(home, others=others, stale_locks=_stale_locks())
    compiler = _host_compiler()
    gcc = re.search(r"#define __GNUC__ (\d+)", _output_of(compiler, "-dM", "-E", "-x", "c", os.devnull))
    links = _links_cudart(home, compiler)
    return Toolchain(
        home,
        nvcc,
        others,
        gcc=int(gcc[1]) if gcc else None,
        links_cudart=links,
        cudart_elsewhere=None if links else _any_cudart(home),
        stale_locks=_stale_locks(),
    )


def _output_of(*command: str) -> str:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.decode(errors="replace")


def _nvcc_in(home: str) -> Nvcc | None:
    path = os.path.join(home, "bin", "nvcc")
    release = re.search(r"release (\d+)\.(\d+)", _output_of(path, "--version"))
    if release is None:
        return None
    version = int(release[1]), int(release[2])
    # Old toolkits lack this option.
    listed = sorted({int(arch) for arch in re.findall(r"compute_(\d+)", _output_of(path, "--list-gpu-arch"))})
    return Nvcc(path, version, tuple(listed or capabilities_of(version)), _newest_gcc(home))


def _newest_gcc(home: str) -> int | None:
    """From the header that enforces it."""
    for pattern in ("include/crt/host_config.h", "targets/*/include/crt/host_config.h"):
        for header in Path(home).glob(pattern):
            with contextlib.suppress(OSError):
                limit = re.search(rb"gcc versions later than (\d+)", header.read_bytes())
                return int(limit[1]) if limit else None
    return None


def _host_compiler() -> str:
    """PyTorch passes CC to nvcc, which outranks nvcc's own variables."""
    flag = re.search(r"-ccbin[= ](\S+)", os.environ.get("NVCC_PREPEND_FLAGS", ""))
    chosen = os.environ.get("CC") or (flag and flag[1]) or os.environ.get("NVCC_CCBIN") or "gcc"
    return os.path.join(chosen, "gcc") if os.path.isdir(chosen) else chosen


def _links_cudart(home: str, compiler: str) -> bool:
    folder = "lib64" if os.path.exists(os.path.join(home, "lib64")) else "lib"
    searched = [os.path.join(home, folder), *filter(None, os.environ.get("LIBRARY_PATH", "").split(os.pathsep))]
    if any(os.path.exists(os.path.join(each, "libcudart.so")) for each in searched):
        return True
    return os.path.isabs(_output_of(compiler, "-print-file-name=libcudart.so"))


def _any_cudart(home: str) -> str | None:
    found = (path for folder in ("lib*", "targets/*/lib") for path in Path(home).glob(f"{folder}/libcudart.so*"))
    return min((str(path) for path in found if path.exists()), key=lambda path: len(Path(path).name), default=None)


def _stale_locks() -> tuple[str, ...]:
    """A build keeps its lock open until it ends."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.join(cache, "torch_extensions")
    locks = [os.path.join(folder, "lock") for folder, _, names in os.walk(root) if "lock" in names]
    held = _open_files() if locks else set()
    return tuple(sorted(lock for lock in locks if os.path.realpath(lock) not in held))


def _open_files() -> set[str]:
    files = set()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            files.add(os.readlink(descriptor))
    return files
