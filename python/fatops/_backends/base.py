"""What the operators need from an array library."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from fatops import _native
from fatops._arguments import Array
from fatops._backends import fallback
from fatops._backends.description import Definition

DTYPE_NAMES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8")

Allocator = Callable[[Sequence[int], Sequence[int], Any], Array]
"""Makes an array from its sizes, its strides in elements, and its dtype."""


class Backend:
    """One library's arrays. The native module reads the first seven members, and does the rest of a call itself."""

    array_type: type
    dtypes: tuple[Any, ...]
    """The library's own form of each of `DTYPE_NAMES`."""
    describe: Any
    """DLPack's exchange API, or a function from an array to a DLPack capsule or to
    (address, dtype name, CUDA device or -1, shape, strides in elements)."""

    def resources(self, like: Array, device: int) -> tuple[Allocator, int, int, bool]:
        """For `like`'s device: its allocator, the stream, the CPU threads, and whether results must be repeatable."""
        raise NotImplementedError

    def allows_tf32(self) -> bool:
        """Whether the library now lets fp32 matrix products on a GPU drop to TF32."""
        return False

    def allows_convolution_tf32(self) -> bool:
        """The same for dense convolutions."""
        return False

    def summary(self, array: Array) -> str:
        """For the error about an array that could not be described."""
        return type(array).__name__

    name: str

    def to_host(self, array: Array) -> Array:
        raise NotImplementedError

    def to_device(self, array: Array, like: Array) -> Array:
        """A NumPy array, or a result of `to_host`, as this library's on the device of `like`."""
        raise NotImplementedError

    @property
    def host(self) -> Backend:
        """The back end of what `to_host` returns."""
        return self

    def wants_gradient(self, *arrays: Array | None) -> bool:
        return False

    def records_plainly(self, *arrays: Array | None) -> bool | None:
        """Whether autograd records a call on these, or None if `run_plain` cannot take it."""
        return None

    def run_plain(self, op: Definition, arguments: tuple[Any, ...], tables: tuple[Any, ...] | None) -> Any:
        """A call over tables from our own caches, which nobody edits and autograd need not see. None if it is unusual.

        Args:
            tables: If the call records: the adjoint's arguments that follow the floating-point ones.
        """
        raise NotImplementedError

    def autocast(self, array: Array) -> Array:
        """`array` in the dtype in which the library now wants matrix products."""
        return array

    def expect_array(self, name: str, value: Any, optional: bool = False) -> None:
        if not isinstance(value, self.array_type) and not (optional and value is None):
            raise TypeError(f"{name} must be a {self.name} array like the first argument, got {type(value).__name__}")

    def checked(self, op: Definition, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments in the forms that the native module and PyTorch's dispatcher take."""
        arguments = op.normalised(arguments)
        for operand, value in zip(op.inputs, arguments):
            self.expect_array(operand.name, value, operand.is_optional)
        return arguments

    def run(self, op: Definition, arguments: tuple[Any, ...]) -> Any:
        """The result or results, with no autograd history. They are computed on the CPU if no image fits the GPU."""
        try:
            return _native.run(self, op.index, arguments)
        except _native.NoImageError as error:
            fallback.permit(error)
        results = _native.run(self.host, op.index, self._on_host(arguments))
        if len(op.outputs) == 1:
            return self.to_device(results, arguments[0])
        return tuple(None if result is None else self.to_device(result, arguments[0]) for result in results)

    def run_into(self, op: Definition, arguments: tuple[Any, ...], outputs: tuple[Array | None, ...]) -> None:
        """As `run`, into the caller's arrays."""
        try:
            return _native.run_into(self, op.index, arguments, outputs)
        except _native.NoImageError as error:
            fallback.permit(error)
        results = self._on_host(outputs)
        _native.run_into(self.host, op.index, self._on_host(arguments), results)
        for output, result in zip(outputs, results):
            if output is not None:
                output[...] = self.to_device(result, output)
        return None

    def run_function(self, function: Callable[..., Sequence[Any]], *arguments: Any) -> Sequence[Any]:
        """As `run`, for `function(backend, *arguments)`: building maps and running networks have no description."""
        try:
            return function(self, *arguments)
        except _native.NoImageError as error:
            fallback.permit(error)
        results = function(self.host, *self._on_host(arguments))
        kind = self.host.array_type
        return [self.to_device(item, arguments[0]) if isinstance(item, kind) else item for item in results]

    def _on_host(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self.to_host(item) if isinstance(item, self.array_type) else item for item in arguments)
