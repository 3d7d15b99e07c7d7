"""NumPy's arrays, which need no care, and the interface for the others."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

T = TypeVar("T")


class Cached:
    """A tuple that starts with an array, and whose arrays have just been written on the current stream."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def get(self) -> Any:
        """The tuple, ready to be read on the current stream."""
        return self.value

    def current_stream(self) -> int | None:
        """That of the arrays' device: a result of `get` stays good for it. None while a compiler traces."""
        return 0

    @staticmethod
    def build(function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that makes a new map or new links, so that its results are ordinary arrays."""
        return function(*arguments)

    @staticmethod
    def complete(function: Callable[..., T], *arguments: Any) -> T:
        """The same for further tables of a map that exists. To a tracer they are constants, like that map."""
        return function(*arguments)

    @staticmethod
    def is_capturing(array: Any) -> bool:
        """Whether work now goes into a CUDA graph. Its results must not be kept: only a replay writes them."""
        return False

    @staticmethod
    def copy(array: Any) -> Any:
        return array.copy()
