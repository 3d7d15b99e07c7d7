"""The backends of NumPy and of CuPy, which copies its interface."""

from __future__ import annotations

import sys
from typing import Any, Sequence

import numpy as np

from fatops._backend import Array, Backend


class NumpyBackend(Backend):
    name = "NumPy"

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def empty(self, like: Array, shape: Sequence[int], dtype: Any = None, channels_last: bool = False) -> Array:
        dtype = like.dtype if dtype is None else dtype
        if channels_last:
            return self._allocate(like, (shape[0], *shape[2:], shape[1]), dtype).transpose(0, 3, 1, 2)
        return self._allocate(like, shape, dtype)

    def is_channels_last(self, array: Array) -> bool:
        return array.ndim == 4 and not array.flags.c_contiguous and array.transpose(0, 2, 3, 1).flags.c_contiguous

    def describe(self, operands: list[Any]) -> list[Any]:
        return [item if item is None or isinstance(item, list) else self._describe_array(item) for item in operands]

    def _describe_array(self, array: Array) -> tuple[Any, ...]:
        dtype = array.dtype
        size = dtype.itemsize or 1
        name = dtype.name if dtype.isnative else f"{dtype.name} in swapped byte order"
        if any(stride % size for stride in array.strides):
            name = f"{name} with strides of {array.strides} bytes, which split its elements"
        if type(array) is not np.ndarray and np.ma.is_masked(array):
            name = f"{name} with masked elements, which need filling first"
        return (
            self.address(array),
            name,
            self._device(array),
            array.shape,
            tuple(step // size for step in array.strides),
        )

    def resources(self, like: Array, workspace: Array | None, size: int) -> tuple[int, int, bool, int, int]:
        torch = sys.modules.get("torch")
        return 0, torch.get_num_threads() if torch else 0, False, self.address(workspace) if size else 0, size

    def address(self, array: Array) -> int:
        return array.__array_interface__["data"][0]

    def from_numpy(self, like: Array, values: Array) -> Array:
        return values

    def _allocate(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def _device(self, array: Array) -> int:
        return -1


class CupyBackend(NumpyBackend):
    name = "CuPy"

    def owns(self, value: object) -> bool:
        cupy = sys.modules.get("cupy")
        return cupy is not None and isinstance(value, cupy.ndarray)

    def resources(self, like: Array, workspace: Array | None, size: int) -> tuple[int, int, bool, int, int]:
        with like.device:
            return (
                sys.modules["cupy"].cuda.get_current_stream().ptr,
                0,
                False,
                self.address(workspace) if size else 0,
                size,
            )

    def address(self, array: Array) -> int:
        return array.data.ptr

    def to_host(self, array: Array) -> Array:
        return array.get()

    def from_numpy(self, like: Array, values: Array) -> Array:
        with like.device:
            return sys.modules["cupy"].asarray(values)

    def copy_from_host(self, array: Array, host: Array) -> None:
        with array.device:
            array[...] = self.from_numpy(array, host)

    @property
    def host(self) -> Backend:
        return NUMPY

    def _allocate(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype)

    def _device(self, array: Array) -> int:
        return array.device.id


NUMPY = NumpyBackend()
CUPY = CupyBackend()
