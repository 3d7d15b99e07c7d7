"""Whether anything but autograd is watching what is done with tensors, on any version of PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# An old PyTorch lacks these questions, and the tracers that they ask about. `bool()` is a quick False.
is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)
is_transforming = getattr(_C, "_are_functorch_transforms_active", bool)
_dispatch_modes = getattr(_C, "_len_torch_dispatch_stack", int)
_has_function_mode = getattr(_C, "_is_torch_function_mode_enabled", bool)
jit_trace = _C._get_tracing_state


def is_recording_graph() -> bool:
    """Whether a compiler or a tracer would miss work that does not go through PyTorch's dispatcher."""
    return is_compiling() or _dispatch_modes() > 0 or jit_trace() is not None


def is_tracing() -> bool:
    """Whether tensors may have no values or address to look at."""
    return is_recording_graph() or is_transforming()


def is_watched() -> bool:
    """Whether a call must not go straight to the kernels. It is on every call's path, so it calls no function above."""
    return (
        is_compiling()
        or _dispatch_modes() > 0
        or _has_function_mode()
        or is_transforming()
        or jit_trace() is not None
        or forward_ad._current_level >= 0
    )


def are_plain(*tensors: Any) -> bool:
    """Whether each is None or an ordinary tensor, and nothing is watching."""
    if is_watched():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator takes twice as long)
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_neg()):
            return False
    return True


def have_tangents(*tensors: Any) -> bool:
    """Whether any is a dual tensor of forward-mode autograd."""
    return forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )
