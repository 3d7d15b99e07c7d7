"""When a layer may skip the call of a PyTorch module: only if nothing could tell."""

from __future__ import annotations

from typing import Any, Tuple

from torch import nn
from torch.nn.modules import module as modules

Activation = Tuple[str, float]
"""The name that the kernels know, and the negative slope."""

LINEAR: Activation = ("linear", 0.0)
RELU: Activation = ("relu", 0.0)

_GLOBAL_HOOKS = [
    hooks for name, hooks in vars(modules).items() if name.startswith("_global_") and name.endswith("hooks")
]


def unobserved_state(module: nn.Module) -> dict[str, Any] | None:
    """A module's attributes, if calling it would do nothing but run its class's `forward`.

    They are several times quicker to read from this dictionary than through the module.
    """
    own = module.__dict__
    has_hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or any(_GLOBAL_HOOKS)
    return None if has_hooks or own.get("_backward_pre_hooks") or "forward" in own else own


def is_unobserved(module: nn.Module) -> bool:
    return unobserved_state(module) is not None


def activation_of(module: Any) -> Activation | None:
    """What a norm's kernel would do in place of calling `module`, if it can."""
    if type(module) is nn.ReLU:
        return None if unobserved_state(module) is None else RELU
    if type(module) is nn.LeakyReLU and module.negative_slope >= 0 and is_unobserved(module):
        return "lrelu", float(module.negative_slope)
    return None
