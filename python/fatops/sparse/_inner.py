"""The PyTorch modules inside layers, by a shorter way where nothing can tell: one scan is bound by the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from fatops._backends.tracing import are_plain
from fatops._ops import normalize_rows

_GLOBAL_HOOKS = [
    hooks for name, hooks in vars(modules).items() if name.startswith("_global_") and name.endswith("hooks")
]
_HOOKS = [name for name in vars(nn.Module()) if name.endswith(("ward_hooks", "ward_pre_hooks"))]


def _is_unobserved(module: nn.Module) -> bool:
    """Whether calling it would do nothing but run its class's `forward`."""
    own = module.__dict__
    for name in _HOOKS:
        if own.get(name):
            return False
    return not any(_GLOBAL_HOOKS) and "forward" not in own


def normalized(norm: Any, features: torch.Tensor) -> torch.Tensor:
    """`norm(features)`. In inference this is one launch, where PyTorch takes three."""
    if type(norm) is not nn.BatchNorm1d or not _is_unobserved(norm):
        return norm(features)
    learned, running = norm._parameters, norm._buffers
    mean, variance = running.get("running_mean"), running.get("running_var")
    if mean is None or variance is None or len(learned) != 2 or not features.is_floating_point():
        return norm(features)
    weight, bias = learned["weight"], learned["bias"]
    if norm.training:
        steps = running.get("num_batches_tracked")
        if steps is None or norm.momentum is None or not norm.track_running_stats or features.shape[0] < 2:
            return norm(features)
        steps.add_(1)
        return torch.batch_norm(features, weight, bias, mean, variance, True, norm.momentum, norm.eps, False)
    if torch.is_grad_enabled() or not are_plain(features, mean, variance, weight, bias) or features.is_meta:
        return torch.batch_norm(features, weight, bias, mean, variance, False, 0.0, norm.eps, False)
    return normalize_rows.FORWARD(features, mean, variance, weight, bias, norm.eps)


def activated(module: Any, features: torch.Tensor) -> torch.Tensor:
    """`module(features)`."""
    if type(module) is nn.ReLU and _is_unobserved(module):
        return features.relu_() if module.inplace else features.relu()
    return module(features)
