"""Activations and dropout: `Minkowski<name>` holds `torch.nn.<name>` as `module`, and takes its arguments."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import nn

from fatops import sparse
from fatops._for_dropins import Rows, expect_kind
from fatops.sparse.functional import expect_channels

from .MinkowskiCommon import MinkowskiModuleBase

_MODULES = (
    *("CELU", "ELU", "GELU", "LeakyReLU", "PReLU", "RReLU", "ReLU", "ReLU6", "SELU", "SiLU", "Threshold"),
    *("Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LogSigmoid", "Sigmoid", "Tanh", "Tanhshrink"),
    *("LogSoftmax", "Softmax", "Softmin", "Softplus", "Softshrink", "Softsign", "AlphaDropout", "Dropout"),
)

__all__ = ["MinkowskiAdaptiveLogSoftmaxWithLoss", "MinkowskiSinusoidal"]
__all__ += [f"Minkowski{name}" for name in _MODULES]


class MinkowskiNonlinearityBase(MinkowskiModuleBase, sparse.Pointwise):
    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(self.MODULE(*arguments, **keywords))


for _name in _MODULES:
    _members = {"MODULE": getattr(nn, _name), "__module__": __name__}
    globals()[f"Minkowski{_name}"] = type(f"Minkowski{_name}", (MinkowskiNonlinearityBase,), _members)


class MinkowskiAdaptiveLogSoftmaxWithLoss(MinkowskiNonlinearityBase):
    """Takes a target for each row and returns PyTorch's `(output, loss)`, like the losses of `MinkowskiFunctional`."""

    MODULE = nn.AdaptiveLogSoftmaxWithLoss

    def forward(self, input: Rows, target: torch.Tensor) -> Any:  # type: ignore[override]
        expect_kind("the input", input, Rows)
        return self.module(input.features, target)


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """coef * sin(x @ kernel + bias)."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Rows) -> Rows:
        expect_kind("the input", input, Rows)
        expect_channels(input, self.in_channel)
        return input.on(torch.addmm(self.bias, input.features, self.kernel).sin() * self.coef, input.key)
