"""PyTorch's tensors."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from fatops._cached.host import Cached, T

Function = TypeVar("Function", bound=Callable[..., Any])

_REFUSAL = (
    "fatops cannot build a sparse map or links while PyTorch traces or exports a model, because they depend on the "
    "coordinates' values. Record the model with fatops.sparse.record instead. For one fixed cloud, build its maps "
    "first, for example by running the model on the same SparseTensor: they are then constants."
)
_BREAK = {"msg": _REFUSAL} if torch.__version__ >= "2.7" else {}
_TRACING_MODES = ("ProxyTorchDispatchMode", "FakeTensorMode", "FunctionalTensorMode")


def _absent() -> bool:
    return False


# Each of these came with the feature that it asks about.
is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", _absent)
_has_transforms = getattr(torch._C, "_are_functorch_transforms_active", _absent)
_has_modes = getattr(torch._C, "_len_torch_dispatch_stack", _absent)
_has_early_modes = getattr(torch._ops, "_len_torch_dispatch_stack_pre_dispatch", _absent)
_functorch: Any = getattr(torch._C, "_functorch", None)
_is_wrapped = getattr(_functorch, "is_functorch_wrapped_tensor", lambda tensor: False)
_set_tracing_state = cast(Any, torch._C)._set_tracing_state
raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


def refuse_tracers(*values: Any) -> None:
    """Raises where values are unknown, or would be recorded as the bare allocation of their arrays."""
    modes = _python_dispatch._get_current_dispatch_mode_stack() if _has_modes() else ()
    if (
        torch._C._get_tracing_state() is not None
        or _has_early_modes()
        or any(type(mode).__name__ in _TRACING_MODES for mode in modes)
        or any(hasattr(value, "fake_mode") for value in values)
    ):
        raise RuntimeError(_REFUSAL)


def unwrapped(value: Any) -> Any:
    """A tensor without the wrappers of `torch.func`. Anything else stays as it is."""
    while isinstance(value, torch.Tensor) and _is_wrapped(value):
        if _functorch.is_batchedtensor(value):
            raise RuntimeError(
                "vmap cannot map over coordinates, masks or links, because each item would have other rows: put the "
                "clouds into one batch, or map over the features only"
            )
        if torch._is_functional_tensor(value):
            torch._sync(value)
        value = _functorch.get_unwrapped(value)
    return value


def is_differentiated(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or _is_wrapped(tensor) or forward_ad.unpack_dual(tensor).tangent is not None


@contextlib.contextmanager
def _outside_of_modes() -> Iterator[None]:
    """A tensor that is made in a transform or in inference mode cannot be used freely after it."""
    with contextlib.ExitStack() as stack:
        while _has_transforms():
            stack.callback(_functorch.push_dynamic_layer_stack, _functorch.pop_dynamic_layer_stack())
        if _has_modes() or _has_early_modes():
            stack.enter_context(_python_dispatch._disable_current_modes())
        stack.callback(_set_tracing_state, torch._C._get_tracing_state())
        _set_tracing_state(None)
        stack.enter_context(torch.inference_mode(False))
        yield


def _call(function: Callable[..., T], arguments: tuple[Any, ...], is_new: bool) -> T:
    if is_compiling():
        torch._dynamo.graph_break(**_BREAK)
        return torch.compiler.disable(_call)(function, arguments, is_new)
    is_watched = _has_modes() or _has_early_modes() or torch._C._get_tracing_state() is not None
    if is_new and (is_watched or any(hasattr(value, "fake_mode") for value in arguments)):
        refuse_tracers(*arguments)
    if not (is_watched or _has_transforms() or torch.is_inference_mode_enabled()):
        return function(*arguments)
    plain = [unwrapped(value) for value in arguments]
    with _outside_of_modes():
        return function(*plain)


def builds(function: Function) -> Function:
    """Makes every call of a function go through `CachedTensors.build`. It takes no keywords."""

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        return _call(function, arguments, True)

    return cast(Function, wrapper)


class CachedTensors(Cached):
    def __init__(self, value: Any) -> None:
        self.value = value
        self._device = value[0].get_device() if value[0].is_cuda else -1
        if self._device >= 0:
            writer = raw_stream(self._device)
            self._readers = {writer}
            # The default stream can be asked at any later time, so most programs never pay for an event.
            self._written = torch.cuda.current_stream(self._device).record_event() if writer else None
            if writer and torch.cuda.is_current_stream_capturing():
                self._written = None

    def get(self) -> Any:
        if self._device >= 0 and not is_compiling() and raw_stream(self._device) not in self._readers:
            self.complete(self._admit_stream)
        return self.value

    def _admit_stream(self) -> None:
        # A capture may not wait for work outside it. PyTorch starts one by waiting for the whole device.
        if self.is_capturing(self.value[0]):
            return
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._written or torch.cuda.default_stream(self._device).record_event())
        for item in self.value:
            if isinstance(item, torch.Tensor):
                unwrapped(item).record_stream(stream)
        self._readers.add(stream.cuda_stream)

    @staticmethod
    def build(function: Callable[..., T], *arguments: Any) -> T:
        return _call(function, arguments, True)

    @staticmethod
    def complete(function: Callable[..., T], *arguments: Any) -> T:
        return _call(function, arguments, False)

    @staticmethod
    def is_capturing(array: Any) -> bool:
        if not array.is_cuda or not raw_stream(array.get_device()):
            return False
        with torch.cuda.device(array.get_device()):
            return torch.cuda.is_current_stream_capturing()

    @staticmethod
    def copy(array: Any) -> Any:
        return array.clone()
