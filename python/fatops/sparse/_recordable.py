"""The one point at which `fatops.sparse.record` sees the sparse layers."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

recorders: dict[int, Callable[..., Any]] = {}
"""For each thread that is recording, what is called with (function, arguments, keywords) in a layer's place."""


def recordable(function: Function) -> Function:
    """Marks a function that `_recording/sparse_calls.py` can turn into steps of a network."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if recorders and threading.get_ident() in recorders:
            return recorders[threading.get_ident()](function, arguments, keywords)
        return function(*arguments, **keywords)

    return cast(Function, wrapper)
