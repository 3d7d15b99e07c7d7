"""What every family of cases tells the code that checks and times it."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from fatops.bench.cases import Case
from fatops.bench.results import OURS
from fatops.bench.timing import autograd_on_this_thread

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
}
# Relative L2 errors, several times what rounding gives. That of fp32 is too tight for a TF32 product, at 3e-4, to pass.
_TOLERANCES = {"fp32": 1e-4, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2, "int32": 0.0}
# Other implementations round between their steps, and cuDNN uses TF32 by default.
_PEER_SLACK = 30


class Implementation(NamedTuple):
    name: str
    """OURS, PLAIN or a peer's name."""
    function: Callable[..., Any]
    """Takes the workload's operands."""
    method: str
    """How its GPU time is taken; see `fatops.bench.timing`."""
    needs_default_stream: bool = False
    """It ignores the current stream, so on any other its kernels would race with PyTorch's and escape the timer."""


class Cost(NamedTuple):
    """The least that one pass must do."""

    bytes: int
    flop: int


class Workload:
    """One case's random operands on a device, and the implementations that take them."""

    operands: Sequence[Tensor]
    differentiable: Sequence[int] = ()
    """The positions of the operands that get a gradient."""
    rotates_inputs = True
    """Whether successive calls on a GPU read different copies of the operands, so that the L2 cache is cold."""
    rotates_outputs = False
    threaded_autograd = True

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.device = device
        self.dtype = DTYPES[case.dtype]
        self.arithmetic = "fp32"
        """The dtype whose ceiling limits this case's arithmetic."""
        self.sizes: dict[str, int] = {}
        """Facts about the operands that the case's name does not give."""
        self._generator = torch.Generator(device).manual_seed(0)

    def implementations(self) -> list[Implementation]:
        raise NotImplementedError

    def reference(self, *operands: Tensor) -> Any:
        """The right answer, in plain PyTorch. It is given the operands widened to fp32."""
        raise NotImplementedError

    def cost(self, pass_name: str) -> Cost:
        raise NotImplementedError

    def comparable(self, result: Any) -> Tensor:
        """A result in the form in which it is compared with the reference's."""
        return result.detach()

    def tolerances(self, pass_name: str, implementation: str) -> list[float]:
        """The largest relative error that each result of a pass may have."""
        tolerance = _TOLERANCES[self.case.dtype]
        if implementation != OURS:
            tolerance = min(tolerance * _PEER_SLACK, 0.05)
        return [tolerance] * (len(self.differentiable) if pass_name == "backward" else 1)

    def normal(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self._generator)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """PyTorch's global switches as this case wants them."""
        with contextlib.ExitStack() as stack:
            for library in (torch.backends.cuda.matmul, torch.backends.cudnn):
                stack.enter_context(allowing_tf32(library, self.case.dtype == "tf32"))
            if not self.threaded_autograd:
                stack.enter_context(autograd_on_this_thread())
            if self.case.parameters.get("deterministic"):
                torch.use_deterministic_algorithms(True)
                stack.callback(torch.use_deterministic_algorithms, False)
            yield


@contextlib.contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def allowing_tf32(backend: Any, allowed: bool) -> ContextManager[None]:
    return assigned(backend, "allow_tf32", allowed)


def size_in_bytes(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
