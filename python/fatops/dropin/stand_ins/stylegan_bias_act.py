"""fatops in place of StyleGAN's `torch_utils.ops.bias_act`."""

from __future__ import annotations

import functools
import math
from typing import Any

from torch import Tensor

import fatops
from fatops._for_dropins import checked_arguments
from fatops.reference import with_torch

__all__ = ["activation_funcs", "bias_act"]


class _Activation(dict):
    """Callers read it by attribute or by key."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _activate(act: str, x: Tensor, alpha: float | None = None, **unused: Any) -> Tensor:
    return with_torch.bias_act(x, act=act, alpha=alpha, gain=1)


_NAMES = ("linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish")
activation_funcs = {
    name: _Activation(
        func=functools.partial(_activate, name),
        def_alpha=0.2 if name == "lrelu" else 0.0,
        def_gain=math.sqrt(2) if name in ("relu", "lrelu", "swish") else 1.0,
        cuda_idx=number + 1,
        ref={"linear": "", "swish": "x"}.get(name, "y"),
        has_2nd_grad=name not in ("linear", "relu", "lrelu"),
    )
    for number, name in enumerate(_NAMES)
}


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    """`fatops.bias_act`, except that `impl="ref"` is plain PyTorch."""
    if impl != "ref":
        return fatops.bias_act(x, b, dim, act, alpha, gain, clamp, impl)
    x, b, *attributes = checked_arguments("bias_act", x, b, dim, act, alpha, gain, clamp)
    return with_torch.bias_act(x, None if b is None else b.to(x.dtype), *attributes)


_bias_act_ref = functools.partial(bias_act, impl="ref")


def _init() -> bool:
    """Whether the plugin is ready. There is none to build."""
    return True
