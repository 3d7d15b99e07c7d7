"""Native calls that always need workspace, in one trip.

`Backend.launch` first calls without any, to learn the size. That suits operators that seldom need it, but every sparse
convolution and every map does, and a network repeats the same few sizes in each step.
"""

from __future__ import annotations

from typing import Any, Callable, Hashable

from fatops._backend import Backend

# Beside a call that needs more, a second trip costs nothing.
_MOST_BYTES = 2**26
_MOST_KINDS = 4096
_enough: dict[Hashable, int] = {}


def launch_with_workspace(
    backend: Backend,
    kind: Hashable,
    function: Callable[..., int],
    inputs: list[Any],
    outputs: list[Any],
    *parameters: Any,
) -> None:
    """As `backend.launch`, starting with the most that a call of this `kind` has needed.

    The library checks the size, so a poor choice of `kind` costs only a trip or some memory.
    """
    known = _enough.get(kind, 0)
    size = backend.launch_with(known, function, inputs, outputs, parameters)
    if size != known:
        if len(_enough) >= _MOST_KINDS:
            _enough.clear()
        _enough[kind] = size if size <= _MOST_BYTES else 0
