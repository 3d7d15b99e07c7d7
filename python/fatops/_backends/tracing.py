"""Whether anything but autograd is watching what is done with tensors, on any version of PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import traceback
from typing import Any, Iterator

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from fatops import _native

_C: Any = torch._C
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# An old PyTorch lacks these questions, and the tracers that they ask about. `bool()` is a quick False.
is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)
is_transforming = getattr(_C, "_are_functorch_transforms_active", bool)
_dispatch_modes = getattr(_C, "_len_torch_dispatch_stack", int)
_has_function_mode = getattr(_C, "_is_torch_function_mode_enabled", bool)
is_jit_tracing = _C._is_tracing
_early_modes = getattr(torch._ops, "_len_torch_dispatch_stack_pre_dispatch", int)
_functorch = getattr(_C, "_functorch", _C)
is_transformed = getattr(_functorch, "is_functorch_wrapped_tensor", lambda tensor: False)
# The vmap behind `is_grads_batched` and `jacobian(vectorize=True)` shows only in its tensors.
is_vectorized = getattr(_functorch, "is_legacy_batchedtensor", lambda tensor: False)
raw_stream = getattr(_C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
# Whether a backward pass retains the graph. If not, a Function must drop tables that it hid from autograd.
keeps_graph: Any = getattr(_C._autograd, "_get_current_graph_task_keep_graph", None)
CAN_HIDE_TABLES = keeps_graph is not None
_TRACING_MODES = ("ProxyTorchDispatchMode", "FakeTensorMode", "FunctionalTensorMode")


def _questions() -> tuple[Any, ...]:
    """Whether gradients are enabled, and whether a dispatch mode, a transform or `torch.jit.trace` is active.

    Asking PyTorch's C++ library saves a small training call 5% of its time. A mangled name holds the parameters' types,
    so one that is found can be called.
    """
    try:
        c10 = ctypes.CDLL("libc10.so", os.RTLD_NOLOAD)
        names = "_ZN3c108GradMode10is_enabledEv", "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"
        is_enabled, has_key = (ctypes.cast(c10[name], ctypes.c_void_p).value for name in names)
        keys = "Python", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "Tracer"
        return ((is_enabled, 0), *((has_key, int(_C._dispatch_key_parse(key))) for key in keys))
    except (OSError, AttributeError):
        return torch.is_grad_enabled, _dispatch_modes, is_transforming, is_jit_tracing


def _router(*watchers: Any) -> Any:
    parts = watchers, forward_ad, "_current_level", _QUESTIONS[0], "requires_grad", torch.Tensor.is_neg
    return _native.make_router(*PLAIN_TYPES, *parts)


_QUESTIONS = _questions()
# `route(floating, differentiable, arguments)` is None unless the first `floating` arguments are ordinary tensors or
# None, and only autograd is watching. It then says whether autograd records the call. A compiler cannot follow it.
route = _router(_has_function_mode, *_QUESTIONS[1:])
# The same for a gradient whose forward pass was plain. It is also None if the backward pass records.
route_gradient = _router(*_QUESTIONS)


def is_recording_graph() -> bool:
    """Whether a compiler or a tracer would miss work that does not go through PyTorch's dispatcher."""
    return is_compiling() or _dispatch_modes() > 0 or is_jit_tracing()


def is_exporting_onnx() -> bool:
    """Whether `torch.onnx.export` is recording this call. After Dynamo, it records Dynamo's graph."""
    if is_compiling() or not is_recording_graph() or "torch.onnx" not in sys.modules:
        return False
    if not is_jit_tracing():
        return torch.onnx.is_in_onnx_export()
    # That flag is not set for tools that call the TorchScript exporter's steps themselves.
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("torch.onnx.") for name in callers)


def is_tracing() -> bool:
    """Whether tensors may have no values or address to look at."""
    return is_recording_graph() or is_transforming()


def is_watched() -> bool:
    """Whether no call may go straight to the kernels."""
    return is_compiling() or route(0, 0, ()) is None


def are_plain(*tensors: Any) -> bool:
    """Whether each is None or an ordinary tensor, and nothing is watching."""
    return not is_compiling() and route(len(tensors), len(tensors), tensors) is not None


def have_tangents(*tensors: Any) -> bool:
    """Whether any is a dual tensor of forward-mode autograd."""
    return forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def hides_values(*values: Any) -> bool:
    """Whether a tracer is at work, or any of these is a fake tensor. A mode that only looks on does not count."""
    if is_watched():
        modes = _python_dispatch._get_current_dispatch_mode_stack() if _dispatch_modes() else ()
        if is_jit_tracing() or _early_modes() or any(type(mode).__name__ in _TRACING_MODES for mode in modes):
            return True
    for value in values:  # noqa: SIM110 (a generator takes twice as long)
        if hasattr(value, "fake_mode"):
            return True
    return False


def without_transforms(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor inside torch.func's wrappers, or None if vmap maps over it."""
    while is_transformed(tensor):
        if _functorch.is_batchedtensor(tensor):
            return None
        if torch._is_functional_tensor(tensor):
            torch._sync(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Hides what is done inside from transforms, dispatch modes and `torch.jit.trace`."""
    with contextlib.ExitStack() as stack:
        while is_transforming():
            stack.callback(_functorch.push_dynamic_layer_stack, _functorch.pop_dynamic_layer_stack())
        if _dispatch_modes() or _early_modes():
            stack.enter_context(_python_dispatch._disable_current_modes())
        stack.callback(_C._set_tracing_state, _C._get_tracing_state())
        _C._set_tracing_state(None)
        yield


def may_hook_saved_tensors() -> bool:
    """As checkpointing and offloading do."""
    autograd = _C._autograd
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        return autograd._top_saved_tensors_default_hooks(True) is not None
    if not hasattr(autograd, "_saved_tensors_hooks_disable") or not autograd._saved_tensors_hooks_is_enabled():
        return True
    try:
        autograd._saved_tensors_hooks_disable("")  # An older PyTorch shows them only by refusing this.
    except RuntimeError:
        return True
    finally:
        autograd._saved_tensors_hooks_enable()
    return False
