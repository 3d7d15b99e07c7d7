"""Tensors as operands."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from fatops import _native
from fatops._backend import Backend

_DTYPES = {"uint8": torch.uint8, "int32": torch.int32, "int64": torch.int64, "float32": torch.float32}
LARGE = 2**20
_to_dlpack = torch._C._to_dlpack
_is_deterministic = torch._C._get_deterministic_algorithms
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)

OPERATORS: dict[str, Callable[..., Any]] = {}
"""The differentiable form of each function of `fatops._compute`, by its name."""


def _describe_or_name(tensor: torch.Tensor) -> Any:
    try:
        return _to_dlpack(tensor)
    except (RuntimeError, BufferError):
        # A dtype name that the native module does not know, so that its error names the argument.
        return 0, f"a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}", -1, (), ()


class TorchBackend(Backend):
    name = "PyTorch"
    passes_arrays = _native.use_exchange_api(torch.Tensor)
    _has_memory = True

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def empty(
        self, like: torch.Tensor, shape: Sequence[int], dtype: Any = None, channels_last: bool = False
    ) -> torch.Tensor:
        if channels_last:
            array = torch.empty(
                shape,
                dtype=_DTYPES.get(dtype, dtype) or like.dtype,
                device=like.device,
                memory_format=torch.channels_last,
            )
        elif not shape:
            array = like.new_empty((), dtype=_DTYPES.get(dtype, dtype))
        else:  # Separate sizes parse faster.
            array = like.new_empty(*shape) if dtype is None else like.new_empty(*shape, dtype=_DTYPES.get(dtype, dtype))
        if not like.is_cuda and self._has_memory and array.numel() >= LARGE:
            _native.prefer_huge_pages(array.data_ptr(), array.numel() * array.element_size())
        return array

    def is_channels_last(self, array: torch.Tensor) -> bool:
        return array.ndim == 4 and not array.is_contiguous() and array.is_contiguous(memory_format=torch.channels_last)

    def describe(self, operands: list[Any]) -> list[Any]:
        try:
            return [item if item is None or type(item) is list else _to_dlpack(item) for item in operands]
        except (RuntimeError, BufferError):
            return [_describe_or_name(item) if self.owns(item) else item for item in operands]

    def explain_refusal(self, function: Callable[..., int], operands: list[Any], parameters: tuple[Any, ...]) -> None:
        described = self.describe(operands) if self.passes_arrays else []
        if any(type(item) is tuple for item in described):
            try:
                function(described, (0, 0, False, 0, 0), *parameters)
            except ValueError as error:
                raise error from None

    def resources(self, like: torch.Tensor, workspace: Any, size: int) -> tuple[int, int, bool, int, int]:
        address = workspace.data_ptr() if size else 0
        if like.is_cuda:
            return _raw_stream(like.get_device()), 0, _is_deterministic(), address, size
        return 0, torch.get_num_threads(), False, address, size

    def is_lazy_zero(self, operand: Any) -> bool:
        """Autograd makes them, as the gradient of `sgn` and in the second derivative of `abs`."""
        return isinstance(operand, torch.Tensor) and operand._is_zerotensor()

    def to_host(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach().cpu()

    def from_numpy(self, like: torch.Tensor, values: Any) -> torch.Tensor:
        return torch.from_numpy(values.copy()).to(like.device)

    def copy_from_host(self, array: torch.Tensor, host: torch.Tensor) -> None:
        array.copy_(host)

    def call(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        return OPERATORS[compute.__name__](*arguments)

    def wants_gradient(self, first: torch.Tensor, second: torch.Tensor | None) -> bool:
        if torch.is_grad_enabled() and (first.requires_grad or (second is not None and second.requires_grad)):
            return True
        # A trace may be replayed with gradients, and is compared with a second one taken without them.
        return torch.jit.is_tracing()

    def allows_tf32(self, array: torch.Tensor) -> bool:
        if array.dtype is not torch.float32 or not array.is_cuda:
            return False
        # Once the newer switch has been set, reading the older one raises.
        precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
        return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"

    def autocast(self, array: torch.Tensor) -> torch.Tensor:
        if hasattr(torch, "get_autocast_dtype"):
            kind = "cuda" if array.is_cuda else "cpu"
            wanted = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        elif array.is_cuda:
            wanted = torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
        else:
            wanted = torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
        # Even with nothing to do, `to` takes as long as a launch.
        if wanted is None or array.dtype in (wanted, torch.float64) or not array.is_floating_point():
            return array
        return array.to(wanted)


class ShapeBackend(TorchBackend):
    """Allocates results and computes nothing, for fake and meta tensors."""

    _has_memory = False

    def launch_with(self, size: int, *call: Any) -> int:
        return size


TORCH = TorchBackend()
SHAPES = ShapeBackend()
