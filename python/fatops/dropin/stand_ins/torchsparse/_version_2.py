"""The error for a name of TorchSparse 2.1, whose coordinates and strides have other meanings."""

from __future__ import annotations

from typing import Any

_KEYWORDS = ("padding", "generative", "config", "spatial_range")


def refusal(name: str) -> str:
    return (
        f"{name} belongs to TorchSparse 2, and fatops provides TorchSparse 1.4.0, with the batch index in the last "
        "column. Install TorchSparse 2 for this program: fatops leaves it in place"
    )


def refuse_keywords(keywords: dict[str, Any]) -> None:
    for name in keywords:
        raise TypeError(refusal(f"the argument {name!r}") if name in _KEYWORDS else f"unexpected argument {name!r}")
