"""The image report."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from fatops import _native
from fatops._backends.description import FAMILIES

OPERATORS = FAMILIES
"""The operator families, in the order of `fatops::Operator`."""


class ImageReport(NamedTuple):
    """Which kernel image, or compiled form of the kernels, runs an operator on a device."""

    device: str
    """Where the work is done: "cuda:0", or "cpu", which a GPU with no usable image also reports."""
    device_name: str
    """The model of the GPU or of the processor."""
    image: str
    """Such as "sm_90a", "compute_80" or "avx2"."""
    kind: str
    """"sass", "ptx" (compiled by the driver) or "cpu"."""
    reason: str
    """Why that image was chosen, in words."""
    present: tuple[str, ...]
    """The images that the library holds for the kind of device that was asked about."""


def cuda_device_count() -> int:
    """The GPUs that the driver shows: 0 with no driver, or in a CPU-only build. This initialises CUDA."""
    return _native.cuda_device_count()


def selected_image(operator: str = OPERATORS[0], device: Any = None) -> ImageReport:
    """Reports the image that runs `operator`, one of `OPERATORS`.

    `device` is "cpu", "cuda", "cuda:1", a GPU's number or a `torch.device`; by default the first GPU if there is one.
    """
    if operator not in OPERATORS:
        raise ValueError(f"operator must be one of {', '.join(OPERATORS)}, got {operator!r}")
    if device is None:
        device = "cuda" if cuda_device_count() else "cpu"
    match = re.fullmatch(r"(cpu)|cuda|(?:cuda:)?(\d{1,9})", str(device))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or a GPU's number, got {device!r}")
    index = -1 if match[1] else int(match[2] or 0)
    image, kind, name, reason, present = _native.selected_image(OPERATORS.index(operator), index)
    if image is None:
        return selected_image(operator, "cpu")._replace(reason=reason, present=tuple(present))
    return ImageReport("cpu" if index < 0 else f"cuda:{index}", name, image, kind, reason, tuple(present))
