"""Checks of Python's own types. Shapes, dtypes and devices are checked once, in the native library."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

Array = Any
"""A NumPy, CuPy or PyTorch array."""


def is_tensor(value: Any) -> bool:
    """By an attribute, not through sys.modules: torch.compile would walk that while its own imports change it."""
    return hasattr(value, "is_quantized")


def expect_rank(name: str, array: Any, rank: int, axes: str) -> None:
    if array.ndim != rank:
        raise ValueError(f"{name} must have shape {axes}, got {list(array.shape)}")


def as_int(name: str, value: Any, lowest: int = -(2**31), highest: int = 2**31 - 1) -> int:
    if not isinstance(value, int):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be between {lowest} and {highest}, got {value}")
    return value


def as_ints(name: str, value: Any, count: int, lowest: int = -(2**31), highest: int = 2**31 - 1) -> list[int]:
    """`count` integers, from that many or from one for all."""
    if isinstance(value, int) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        return [as_int(name, value, lowest, highest)] * count
    if len(value) != count:
        raise ValueError(f"{name} must be an integer or {count} of them, got {value!r}")
    return [as_int(name, item, lowest, highest) for item in value]


def as_float(name: str, value: Any) -> float:
    if isinstance(value, (float, int, numbers.Real)):
        return float(value)
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} must be a plain number, which gets no gradient, got a tensor that requires one")
    if getattr(value, "ndim", None) == 0 and any(kind in str(value.dtype) for kind in ("float", "int", "bool")):
        return float(value)
    raise TypeError(f"{name} must be a number, got {value!r}")


def as_finite(name: str, value: Any) -> float:
    number = as_float(name, value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def frozen(attributes: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the backward pass, by which time the caller may have changed its lists."""
    return tuple([tuple(value) if isinstance(value, list) else value for value in attributes])


def expect_impl(impl: str) -> None:
    if impl not in ("cuda", "ref"):
        raise ValueError(f"impl must be 'cuda' or 'ref', got {impl!r}")
