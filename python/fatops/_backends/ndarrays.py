"""The back ends of NumPy and of CuPy, which copies its interface."""

from __future__ import annotations

import functools
import sys
from typing import Any, Sequence

import numpy as np

from fatops import _native
from fatops._arguments import Array
from fatops._backends.base import DTYPE_NAMES, Allocator, Backend
from fatops._backends.description import Definition


class NumpyBackend(Backend):
    name = "NumPy"
    array_type: type = np.ndarray
    dtypes = DTYPE_NAMES

    def describe(self, array: Array) -> tuple[Any, ...]:
        dtype = array.dtype
        size = dtype.itemsize or 1
        name = _name_of(dtype)
        strides = tuple(stride // size for stride in array.strides)
        if any(stride % size for stride in array.strides):
            name = f"{name} with strides of {array.strides} bytes, which split its elements"
        if type(array) is not np.ndarray and np.ma.is_masked(array):
            name = f"{name} with masked elements, which need filling first"
        address, device = self._place(array)
        return address, name, device, array.shape, strides

    def resources(self, like: Array, device: int) -> tuple[Allocator, int, int, bool]:
        torch = sys.modules.get("torch")
        return functools.partial(_allocate, np), 0, torch.get_num_threads() if torch else 0, False

    def to_device(self, array: Array, like: Array) -> Array:
        return array

    def checked(self, op: Definition, arguments: Sequence[Any]) -> tuple[Any, ...]:
        # A dtype may also be a class such as np.float32, which is not equal to its name.
        return tuple(np.dtype(item) if isinstance(item, type) else item for item in super().checked(op, arguments))

    def _place(self, array: Array) -> tuple[int, int]:
        return array.__array_interface__["data"][0], -1


class CupyBackend(NumpyBackend):
    name = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.array_type = cupy.ndarray

    def resources(self, like: Array, device: int) -> tuple[Allocator, int, int, bool]:
        def allocate(sizes: Sequence[int], strides: Sequence[int], dtype: str) -> Array:
            with like.device:
                return _allocate(self.cupy, sizes, strides, dtype)

        with like.device:
            return allocate, self.cupy.cuda.get_current_stream().ptr, 0, False

    def to_host(self, array: Array) -> Array:
        return array.get()

    def to_device(self, array: Array, like: Array) -> Array:
        with like.device:
            return self.cupy.asarray(array)

    @property
    def host(self) -> Backend:
        return NUMPY

    def _place(self, array: Array) -> tuple[int, int]:
        return array.data.ptr, array.device.id


@functools.lru_cache(maxsize=64)
def _name_of(dtype: np.dtype) -> str:
    """NumPy works a name out in Python, which takes longer than a small operator."""
    return dtype.name if dtype.isnative else f"{dtype.name} in swapped byte order"


def _allocate(library: Any, sizes: Sequence[int], strides: Sequence[int], dtype: str) -> Array:
    """A result is either row-major or channels-last."""
    if len(sizes) == 4 and strides[1] < strides[3]:
        return library.empty((sizes[0], sizes[2], sizes[3], sizes[1]), dtype).transpose(0, 3, 1, 2)
    return library.empty(sizes, dtype)


NUMPY = NumpyBackend()
_cupy_backend = functools.lru_cache(maxsize=None)(CupyBackend)


def ndarray_backend(name: str, array: Any) -> Backend:
    """The back end of an array that is not a tensor."""
    if isinstance(array, np.ndarray):
        return NUMPY
    cupy = sys.modules.get("cupy")
    if cupy is None or not isinstance(array, cupy.ndarray):
        raise TypeError(f"{name} must be a NumPy, CuPy or PyTorch array, got {type(array).__name__}")
    return _cupy_backend(cupy)


def run_on_ndarrays(op: Definition, arguments: tuple[Any, ...]) -> Any:
    backend = ndarray_backend(op.inputs[0].name, arguments[0])
    try:
        return backend.run(op, arguments)
    except _native.UnusualArgument:
        pass
    return backend.run(op, backend.checked(op, arguments))
