"""What the machine has."""

from __future__ import annotations

import platform

import torch

import fatops

__all__ = ["cuda_version", "cudart_version", "get_gpu_memory_info", "is_cuda_available", "print_diagnostics"]


def is_cuda_available() -> bool:
    return torch.cuda.is_available()


def cuda_version() -> int:
    """PyTorch's, as 1000 * major + 10 * minor, or -1."""
    major, _, minor = (torch.version.cuda or "").partition(".")
    return 1000 * int(major) + 10 * int(minor.partition(".")[0]) if major else -1


cudart_version = cuda_version


def get_gpu_memory_info() -> tuple[int, int]:
    """The free and the total bytes."""
    return torch.cuda.mem_get_info() if is_cuda_available() else (0, 0)


def print_diagnostics() -> None:
    print(f"MinkowskiEngine 0.5.4, provided by fatops {fatops.__version__}")
    print(f"{platform.platform()}, Python {platform.python_version()}, PyTorch {torch.__version__}")
    print(fatops.selected_image("sparse_conv", "cuda" if is_cuda_available() else "cpu"))
