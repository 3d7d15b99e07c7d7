"""Describes the machine and measures its ceilings: the `context` of a result file."""

from __future__ import annotations

import datetime
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any, Callable

import torch

import fatops
from fatops.bench import timing
from fatops.bench.results import FORMAT_VERSION, rounded
from fatops.bench.workload import DTYPES, allowing_tf32

_ASSUMED_L2_BYTES = 128 << 20  # PyTorch before 2.3 does not say. No card has more.


def describe(device: torch.device, quick: bool, networks: bool) -> dict[str, Any]:
    images = {operator: fatops.selected_image(operator, device) for operator in fatops.OPERATORS}
    on_gpu = device.type == "cuda"
    context: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "executable": "fatops bench",
        "quick": quick,
        "networks": networks,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if on_gpu else _cpu_name(),
        "images": {operator: report.image for operator, report in images.items()},
        "cpu": _cpu_name(),
        "num_cpus": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "fatops_version": fatops.__version__,
        "torch_version": str(torch.__version__),
        "python_version": platform.python_version(),
    }
    if on_gpu:
        context.update(
            driver_version=_driver_version(),
            cuda_version=torch.version.cuda,
            cudnn_version=torch.backends.cudnn.version(),
            memory_bytes=torch.cuda.get_device_properties(device).total_memory,
            l2_bytes=getattr(torch.cuda.get_device_properties(device), "L2_cache_size", _ASSUMED_L2_BYTES),
        )
    context["copy_bytes_per_second"] = _copy_rate(device, quick)
    context["flop_per_second"] = _product_rates(device, quick)
    return context


def _copy_rate(device: torch.device, quick: bool) -> float:
    """Bytes read plus bytes written."""
    if device.type == "cuda":
        size = min(1 << 30, torch.cuda.get_device_properties(device).total_memory // 8)
    else:
        size = 1 << (26 if quick else 29)
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    return _rate(2 * size, lambda: target.copy_(source), device)


def _product_rates(device: torch.device, quick: bool) -> dict[str, float]:
    """A square matrix product in each dtype that the device has one for."""
    on_gpu = device.type == "cuda"
    side = (8192 if on_gpu else 3072) // (4 if quick else 1)

    def rate(name: str) -> float:
        left, right, product = torch.randn(3, side, side, device=device).to(DTYPES[name])
        with allowing_tf32(torch.backends.cuda.matmul, name == "tf32"):
            return _rate(2 * side**3, lambda: torch.mm(left, right, out=product), device)

    major = torch.cuda.get_device_capability(device)[0] if on_gpu else 0
    return {name: rate(name) for name, since in (("fp32", 0), ("tf32", 8), ("fp16", 7), ("bf16", 8)) if major >= since}


def _rate(amount: float, action: Callable[[], object], device: torch.device) -> float:
    run = timing.repeated(action)
    action()
    taken = timing.gpu_time(run, device, "queued", timing.wall_time(run, device), 1)
    return rounded(amount / taken.median * 1e6)


def _cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return "unknown"
