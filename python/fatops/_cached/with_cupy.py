"""CuPy's arrays."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from fatops._cached.host import Cached


def _current_stream(array: Any) -> Any:
    with array.device:
        return sys.modules["cupy"].cuda.get_current_stream()


def _wait(device: Any, waiting: Any, running: Any) -> None:
    with device:
        waiting.wait_event(running.record())


class CachedCupy(Cached):
    def __init__(self, value: Any) -> None:
        self.value = value
        self._writer = _current_stream(value[0])
        self._readers = {self._writer.ptr}

    def get(self) -> Any:
        array = self.value[0]
        stream = _current_stream(array)
        if stream.ptr not in self._readers and not self.is_capturing(array):
            _wait(array.device, stream, self._writer)
            # CuPy's pool gives freed memory straight back to the stream that took it.
            at_release: Any = weakref.finalize(self, _wait, array.device, self._writer, stream)
            at_release.atexit = False
            self._readers.add(stream.ptr)
        return self.value

    def current_stream(self) -> int | None:
        return _current_stream(self.value[0]).ptr

    @staticmethod
    def is_capturing(array: Any) -> bool:
        stream = _current_stream(array)
        return stream.ptr != 0 and stream.is_capturing()
