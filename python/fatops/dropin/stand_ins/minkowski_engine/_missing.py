"""The error for a name that the original has, or once had, and fatops lacks."""

from __future__ import annotations

from typing import Any, Callable


def refusal(owner: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def find(name: str) -> Any:
        raise AttributeError(
            f"fatops' drop-in for MinkowskiEngine 0.5.4 does not provide {owner}.{name}; "
            "its docs/minkowski.md lists what is provided"
        )

    return find
