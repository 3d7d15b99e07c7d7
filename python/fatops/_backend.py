"""What the operators need from an array library."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from fatops import _fallback
from fatops._native import NoImageError

Array = Any
"""A NumPy, CuPy or PyTorch array."""


class Backend:
    """Allocates one library's arrays and hands them to the native operators."""

    name: str
    shortcuts: Any = None
    """The module that takes this library's commonest calls a shorter way, if there is one."""
    passes_arrays = False
    """Whether the native module reads this library's arrays itself, with no need for `describe`."""

    def owns(self, value: object) -> bool:
        raise NotImplementedError

    def empty(self, like: Array, shape: Sequence[int], dtype: Any = None, channels_last: bool = False) -> Array:
        """An array on `like`'s device. `dtype` is the library's own or a name, and defaults to `like`'s."""
        raise NotImplementedError

    def is_channels_last(self, array: Array) -> bool:
        raise NotImplementedError

    def describe(self, operands: list[Any]) -> list[Any]:
        """The form in which the native module takes arrays. None and lists pass through."""
        raise NotImplementedError

    def resources(self, like: Array, workspace: Array | None, size: int) -> tuple[int, int, bool, int, int]:
        """The stream, the CPU threads, whether results must be repeatable, and the workspace's address and size."""
        raise NotImplementedError

    def to_host(self, array: Array) -> Array:
        raise NotImplementedError

    def from_numpy(self, like: Array, values: Array) -> Array:
        """A NumPy array's values on `like`'s device."""
        raise NotImplementedError

    def copy_from_host(self, array: Array, host: Array) -> None:
        raise NotImplementedError

    @property
    def host(self) -> Backend:
        """The backend of what `to_host` returns."""
        return self

    def call(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a function of `fatops._compute`, with autograd if the library has it."""
        return compute(self, *arguments)

    def wants_gradient(self, first: Array, second: Array | None) -> bool:
        return False

    def autocast(self, array: Array) -> Array:
        """`array` in the dtype in which the library now wants matrix products."""
        return array

    def allows_tf32(self, array: Array) -> bool:
        """Whether the library now lets matrix products of `array` drop to TF32."""
        return False

    def is_lazy_zero(self, operand: Any) -> bool:
        """Whether it is an array of zeros that has no memory until it is copied."""
        return False

    def launch(self, function: Callable[..., int], inputs: list[Any], outputs: list[Any], *parameters: Any) -> None:
        """Calls a native operator on the device of `inputs[0]`, or on the CPU if no image runs there."""
        self.launch_with(0, function, inputs, outputs, parameters)

    def launch_with(
        self,
        size: int,
        function: Callable[..., int],
        inputs: list[Any],
        outputs: list[Any],
        parameters: tuple[Any, ...],
    ) -> int:
        """The same, trying `size` bytes of workspace first. Returns the bytes that served."""
        like = inputs[0]
        operands = inputs + outputs if self.passes_arrays else self.describe(inputs + outputs)
        workspace = self.empty(like, (size,), "uint8") if size else None
        try:
            needed = function(operands, self.resources(like, workspace, size), *parameters)
        except NoImageError as error:
            _fallback.permit(error)
            self._launch_on_host(function, inputs, outputs, parameters)
            return size
        except ValueError:
            # These are rare, so no call pays to look for them before one is refused for its null pointer.
            if any(map(self.is_lazy_zero, inputs)):
                inputs = [item.clone() if self.is_lazy_zero(item) else item for item in inputs]
                return self.launch_with(size, function, inputs, outputs, parameters)
            self.explain_refusal(function, operands, parameters)
            raise
        if not needed:
            return size
        del workspace
        workspace = self.empty(like, (needed,), "uint8")
        if function(operands, self.resources(like, workspace, needed), *parameters):
            raise RuntimeError(f"fatops: {function.__name__} asked for {needed} bytes of workspace, then for more")
        return needed

    def explain_refusal(self, function: Callable[..., int], operands: list[Any], parameters: tuple[Any, ...]) -> None:
        """Raises a clearer error than the one that the native module gave for these operands, if there is one."""

    def _launch_on_host(
        self, function: Callable[..., int], inputs: list[Any], outputs: list[Any], parameters: tuple[Any, ...]
    ) -> None:
        copies = [self.to_host(item) if self.owns(item) else item for item in inputs]
        results = [None if output is None else self.to_host(output) for output in outputs]
        self.host.launch(function, copies, results, *parameters)
        for output, result in zip(outputs, results):
            if output is not None:
                self.copy_from_host(output, result)
