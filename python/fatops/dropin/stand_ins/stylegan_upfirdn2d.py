"""fatops in place of StyleGAN's `torch_utils.ops.upfirdn2d`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import fatops
from fatops._for_dropins import (
    centred_padding,
    checked_arguments,
    filter_size,
    parse_factors,
    parse_padding,
    upsampling_gain,
)
from fatops.reference import with_torch

__all__ = ["downsample2d", "filter2d", "setup_filter", "upfirdn2d", "upsample2d"]

# The repository's own conv2d_resample imports these two.
_get_filter_size = filter_size
_parse_padding = parse_padding


def _parse_scaling(scaling: Any) -> tuple[int, int]:
    return parse_factors("scaling", scaling)


def setup_filter(
    f: Any,
    device: Any = "cpu",
    normalize: bool = True,
    flip_filter: bool = False,
    gain: float = 1,
    separable: bool | None = None,
) -> Tensor:
    """`fatops.setup_filter`, except that the result is always a tensor."""
    device = torch.device("cpu" if device is None else device)
    return fatops.setup_filter(f, device, normalize, flip_filter, gain, separable)


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: Any = 1,
    down: Any = 1,
    padding: Any = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """`fatops.upfirdn2d`, except that `impl="ref"` is plain PyTorch."""
    if impl != "ref":
        return fatops.upfirdn2d(x, f, up, down, padding, flip_filter, gain, impl)
    return with_torch.upfirdn2d(*checked_arguments("upfirdn2d", x, f, up, down, padding, flip_filter, gain))


_upfirdn2d_ref = functools.partial(upfirdn2d, impl="ref")


def filter2d(
    x: Tensor, f: Tensor | None, padding: Any = 0, flip_filter: bool = False, gain: float = 1, impl: str = "cuda"
) -> Tensor:
    return upfirdn2d(x, f, 1, 1, centred_padding(padding, f, (1, 1), 0), flip_filter, gain, impl)


def upsample2d(
    x: Tensor,
    f: Tensor | None,
    up: Any = 2,
    padding: Any = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    factors = parse_factors("up", up)
    gain = upsampling_gain(gain, factors)
    return upfirdn2d(x, f, up, 1, centred_padding(padding, f, factors, 1), flip_filter, gain, impl)


def downsample2d(
    x: Tensor,
    f: Tensor | None,
    down: Any = 2,
    padding: Any = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    padding = centred_padding(padding, f, parse_factors("down", down), -1)
    return upfirdn2d(x, f, 1, down, padding, flip_filter, gain, impl)


def _init() -> bool:
    """Whether the plugin is ready. There is none to build."""
    return True
