"""When a layer may skip the call of a PyTorch module: only if nothing could tell."""

from __future__ import annotations

import re
from typing import Any, Callable, Tuple

from torch import nn
from torch.nn.modules import module as modules

Activation = Tuple[str, float]
"""The name that the kernels know, and the negative slope."""

LINEAR: Activation = ("linear", 0.0)
RELU: Activation = ("relu", 0.0)

_HAS_BACKWARD_PRE_HOOKS = hasattr(nn.Module, "register_full_backward_pre_hook")
_RELU_FORWARD = nn.ReLU.forward
GLOBAL_HOOKS = [hooks for name, hooks in vars(modules).items() if re.fullmatch(r"_global_\w+ward(_pre)?_hooks", name)]


def plain_state(module: Any, forward: Callable[..., Any]) -> dict[str, Any] | None:
    """A module's attributes, if nothing but hooks on all modules could make its call more than `forward`.

    They are several times quicker to read from this dictionary than through the module.
    """
    if getattr(type(module), "forward", None) is not forward:
        return None
    own = module.__dict__
    has_hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"]
    return None if has_hooks or (_HAS_BACKWARD_PRE_HOOKS and own["_backward_pre_hooks"]) or "forward" in own else own


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling it would do nothing but run its class's `forward`."""
    return not any(GLOBAL_HOOKS) and plain_state(module, type(module).forward) is not None


def activation_of(module: Any) -> Activation | None:
    """What a norm's kernel would do in place of calling `module`, if it can."""
    if type(module) is nn.ReLU:
        return None if any(GLOBAL_HOOKS) or plain_state(module, _RELU_FORWARD) is None else RELU
    if type(module) is nn.LeakyReLU and module.negative_slope >= 0 and is_unobserved(module):
        return "lrelu", float(module.negative_slope)
    return None
