"""What `patch` puts in the place of torchvision's `deform_conv2d`, and of the modules through which models reach it."""

from __future__ import annotations

import functools
from types import FunctionType, ModuleType
from typing import Any, Collection

from torch import Tensor

from fatops._for_dropins import DEFORM_CONV

_MODULES = ("torchvision", "torchvision.ops", "torchvision.ops.deform_conv")
"""Each holds the next, and the last two hold the function."""


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Under autocast, torchvision's result keeps the input's dtype, so nothing is cast here."""
    return DEFORM_CONV(input, offset, weight, bias, mask, stride, padding, dilation)


def for_torchvision(value: Any, names: Collection[str] = ()) -> Any:
    """What stands for `value` in code that uses `names`. It goes by origin, since mmcv has a namesake that differs."""
    if isinstance(value, ModuleType):
        return _redirected_module(value) if "deform_conv2d" in names and value.__name__ in _MODULES else value
    is_theirs = isinstance(value, FunctionType) and value.__module__ == _MODULES[-1]
    return deform_conv2d if is_theirs and value.__name__ == "deform_conv2d" else value


@functools.lru_cache(maxsize=None)
def _redirected_module(module: ModuleType) -> ModuleType:
    # Under the original's name, torch.compile would import the original again.
    copy = ModuleType(f"patched {module.__name__}")
    steps = {"ops", "deform_conv", "deform_conv2d"} & vars(module).keys()
    vars(copy).update({name: for_torchvision(getattr(module, name), ["deform_conv2d"]) for name in steps})
    vars(copy).update(__getattr__=functools.partial(getattr, module))
    return copy
