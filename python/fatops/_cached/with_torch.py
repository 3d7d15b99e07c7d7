"""PyTorch's tensors."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

import torch

from fatops._backends import tracing
from fatops._backends.tracing import is_compiling, raw_stream
from fatops._cached.host import Cached, T

Function = TypeVar("Function", bound=Callable[..., Any])

_REFUSAL = (
    "fatops cannot build a sparse map or links while PyTorch traces or exports a model, because they depend on the "
    "coordinates' values. Record the model with fatops.sparse.record instead. For one fixed cloud, build its maps "
    "first, for example by running the model on the same SparseTensor: they are then constants."
)
_BREAK = {"msg": _REFUSAL} if torch.__version__ >= "2.7" else {}


def refuse_tracers(*values: Any) -> None:
    """Raises where values are unknown, or would be recorded as the bare allocation of their arrays."""
    if not is_compiling() and tracing.hides_values(*values):
        raise RuntimeError(_REFUSAL)


def unwrapped(value: Any) -> Any:
    """A tensor without the wrappers of `torch.func`. Anything else stays as it is."""
    plain = tracing.without_transforms(value) if isinstance(value, torch.Tensor) else value
    if plain is None and value is not None:
        raise RuntimeError(
            "vmap cannot map over coordinates, masks or links, because each item would have other rows: put the "
            "clouds into one batch, or map over the features only"
        )
    return plain


def is_differentiated(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or tracing.is_transformed(tensor) or tracing.have_tangents(tensor)


def _call(function: Callable[..., T], arguments: tuple[Any, ...], is_new: bool) -> T:
    if is_compiling():
        torch._dynamo.graph_break(**_BREAK)
        return torch.compiler.disable(_call)(function, arguments, is_new)
    if is_new:
        refuse_tracers(*arguments)
    # A tensor that is made in a transform or in inference mode cannot be used freely after it.
    if tracing.is_watched():
        plain = [unwrapped(value) for value in arguments]
        with tracing.suspended(), torch.inference_mode(False):
            return function(*plain)
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return function(*arguments)
    return function(*arguments)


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

    def current_stream(self) -> int | None:
        return None if is_compiling() else raw_stream(self._device) if self._device >= 0 else 0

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
        device = array.get_device() if array.is_cuda else -1
        if device < 0 or not raw_stream(device):
            return False
        if device == torch.cuda.current_device():  # Entering a device takes several times as long.
            return torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(device):
            return torch.cuda.is_current_stream_capturing()

    @staticmethod
    def copy(array: Any) -> Any:
        return array.clone()
