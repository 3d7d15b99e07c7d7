"""fatops in place of StyleGAN3's `torch_utils.ops.filtered_lrelu`."""

from __future__ import annotations

import functools
import math
from typing import Any

from torch import Tensor

import fatops
from fatops._for_dropins import as_int, expect_floats
from fatops.dropin.stand_ins.stylegan_bias_act import _bias_act_ref
from fatops.dropin.stand_ins.stylegan_upfirdn2d import _upfirdn2d_ref

__all__ = ["filtered_lrelu"]


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Any = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Tensor:
    """`fatops.filtered_lrelu`, except that `impl="ref"` is plain PyTorch."""
    if impl != "ref":
        return fatops.filtered_lrelu(x, fu, fd, b, up, down, padding, gain, slope, clamp, flip_filter, impl)
    for name, taps in (("fu", fu), ("fd", fd)):
        if taps is not None:
            expect_floats(name, taps)
    # Through the other two stand-ins, which check the rest.
    x = _upfirdn2d_ref(_bias_act_ref(x, b), fu, up, 1, padding, flip_filter, as_int("up", up) ** 2)
    return _upfirdn2d_ref(_bias_act_ref(x, None, 1, "lrelu", slope, gain, clamp), fd, 1, down, 0, flip_filter)


_filtered_lrelu_ref = functools.partial(filtered_lrelu, impl="ref")


def _init() -> bool:
    """Whether the plugin is ready. There is none to build."""
    return True
