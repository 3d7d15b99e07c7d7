"""The functions of `torch.nn.functional` that treat rows one by one, for sparse tensors and fields."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.nn import functional

from fatops._for_dropins import RELU, Rows, activate, expect_kind

from ._missing import refusal

_ROWWISE = (
    *("celu", "elu", "gelu", "glu", "leaky_relu", "prelu", "relu6", "rrelu", "selu", "silu", "threshold"),
    *("hardshrink", "hardsigmoid", "hardswish", "hardtanh", "logsigmoid", "sigmoid", "tanh", "tanhshrink"),
    *("gumbel_softmax", "log_softmax", "softmax", "softmin", "softplus", "softshrink", "softsign"),
    *("alpha_dropout", "batch_norm", "dropout", "linear", "normalize"),
)
_LOSSES = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "hinge_embedding_loss", "kl_div"),
    *("l1_loss", "mse_loss", "multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss", "nll_loss"),
    *("poisson_nll_loss", "smooth_l1_loss", "soft_margin_loss"),
)


def _wrap_tensor(input: Rows, F: torch.Tensor) -> Rows:
    expect_kind("the input", input, Rows)
    return input.with_features(F)


def relu(input: Rows, inplace: bool = False) -> Rows:
    expect_kind("the input", input, Rows)
    return activate(input, RELU, inplace)


def _lift(name: str) -> Callable[..., Any]:
    function, is_loss = getattr(functional, name), name in _LOSSES

    def lifted(input: Rows, *arguments: Any, **keywords: Any) -> Any:
        expect_kind("the input", input, Rows)
        result = function(input.features, *arguments, **keywords)
        return result if is_loss else input.with_features(result)

    lifted.__name__ = lifted.__qualname__ = name
    return lifted


globals().update({name: _lift(name) for name in _ROWWISE + _LOSSES})
__getattr__ = refusal(__name__)
