"""PyTorch's tensors as operands."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fatops import _native
from fatops._backends.base import DTYPE_NAMES, Allocator, Backend
from fatops._backends.description import Definition
from fatops._backends.tracing import CAN_HIDE_TABLES, is_compiling, is_jit_tracing, raw_stream, route

_C: Any = torch._C
_EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)
_is_any_autocast_enabled = getattr(_C, "_is_any_autocast_enabled", lambda: True)
_gpu_count = functools.lru_cache(maxsize=None)(torch.cuda.device_count)
# The allocators of Inductor's generated code skip the dispatcher, and take a third of the time of `new_empty`.
_INDUCTOR = getattr(getattr(_C, "_dynamo", None), "guards", None)
_empty_on_cpu = getattr(_INDUCTOR, "_empty_strided_cpu", None)
_empty_on_current_gpu = getattr(_INDUCTOR, "_empty_strided_cuda", None)


class TorchBackend(Backend):
    name = "PyTorch"
    array_type = Tensor
    dtypes = tuple(getattr(torch, name) for name in DTYPE_NAMES)
    describe = _EXCHANGE_API if _native.reads_exchange_api(_EXCHANGE_API) else _C._to_dlpack

    def resources(self, like: Tensor, device: int) -> tuple[Allocator, int, int, bool]:
        if device < 0:
            return _empty_on_cpu or _allocator_beside(like), 0, torch.get_num_threads(), False
        allocator = _empty_on_current_gpu if _gpu_count() == 1 or device == _C._cuda_getDevice() else None
        return allocator or _allocator_beside(like), raw_stream(device), 0, _C._get_deterministic_algorithms()

    def allows_tf32(self) -> bool:
        # Once the newer switch has been set, reading the older one raises.
        if hasattr(_C, "_get_fp32_precision_getter"):
            return _C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
        return _C._get_cublas_allow_tf32()

    def allows_convolution_tf32(self) -> bool:
        if hasattr(_C, "_get_fp32_precision_getter"):
            return _C._get_fp32_precision_getter("cuda", "conv") == "tf32"
        return _C._get_cudnn_allow_tf32()

    def summary(self, array: Tensor) -> str:
        return f"a {array.layout} tensor of {array.dtype} on {array.device}"

    def to_host(self, array: Tensor) -> Tensor:
        return array.detach().cpu()

    def to_device(self, array: Any, like: Tensor) -> Tensor:
        return (torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array).to(like.device)

    def wants_gradient(self, *arrays: Tensor | None) -> bool:
        if torch.is_grad_enabled():
            for array in arrays:
                if getattr(array, "requires_grad", False):
                    return True
        # A trace may be replayed with gradients, and is compared with a second one taken without them.
        return not is_compiling() and is_jit_tracing()

    def records_plainly(self, *arrays: Tensor | None) -> bool | None:
        records = None if is_compiling() else route(len(arrays), len(arrays), arrays)
        return None if records and not CAN_HIDE_TABLES else records

    def run_plain(self, op: Definition, arguments: tuple[Any, ...], tables: tuple[Any, ...] | None) -> Any:
        try:
            if tables is None:
                return _native.run(self, op.index, arguments)
            return op.apply_plain(*arguments[: op.floating], (*arguments, tables))
        except (_native.UnusualArgument, _native.NoImageError):
            return None

    def autocast(self, array: Tensor) -> Tensor:
        if not is_compiling() and not _is_any_autocast_enabled():
            return array
        if hasattr(torch, "get_autocast_dtype"):
            kind = "cuda" if array.is_cuda else "cpu"
            wanted: Any = torch.get_autocast_dtype(kind)
            if array.dtype == wanted or not torch.is_autocast_enabled(kind):
                return array
        elif array.is_cuda:
            wanted = torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
        else:
            wanted = torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
        # Even with nothing to do, `to` takes as long as a launch.
        if wanted is None or array.dtype in (wanted, torch.float64) or not array.is_floating_point():
            return array
        return array.to(wanted)


class ShapeBackend(TorchBackend):
    """Lets the library check tensors that have no memory to show, as torch.func's have none."""

    def describe(self, array: Tensor) -> Any:
        if not array.is_floating_point() and not array.is_cuda:  # The checks read a table on the host.
            while hasattr(_C, "_functorch") and _C._functorch.is_functorch_wrapped_tensor(array):
                array = _C._functorch.get_unwrapped(array)
            return _C._to_dlpack(array)
        any_aligned_address = 256
        dtype = str(array.dtype).partition(".")[2]
        return any_aligned_address, dtype, array.get_device(), tuple(array.shape), array.stride()


def _allocator_beside(like: Tensor) -> Allocator:
    def allocate(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=like.device)

    return allocate


def direct_apply(function: Any, backward: Any = None) -> Callable[..., Any]:
    """The `apply` of an autograd Function that torch.func's transforms never reach.

    Its own takes microseconds to look for them, and its node half a microsecond to choose between `backward` and `vjp`.
    The node runs `backward` if that is given. Compiled autograd still traces the Function's own.
    """
    function._backward_cls.apply = backward or function.backward
    base: Any = super(torch.autograd.Function, function)
    return base.apply


TORCH = TorchBackend()
SHAPES = ShapeBackend()
