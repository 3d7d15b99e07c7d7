"""`BatchNorm1d` through the library's kernels, with a residual and an activation in the same pass."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor, is_grad_enabled, nn

from fatops._backends.tensors import TORCH
from fatops._backends.tracing import are_plain, is_vectorized
from fatops._images import selected_image
from fatops._ops.normalize_rows import BACKWARD, BATCH, KNOWN, OUTPUT
from fatops._ops.sparse_conv_eager import direct_apply
from fatops.sparse._inner import LINEAR, Activation, is_unobserved
from fatops.sparse._synchronized import SynchronizedNorm

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@functools.lru_cache(maxsize=None)
def _has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and selected_image("sparse_conv", str(device)).kind != "cpu")


class NormCall:
    """One call of a norm, with the module's state as it was then. `of` makes one.

    Attributes:
        running: The running mean and variance and the count of batches, where the call reads or updates them.
        statistics: [4, C], once `measure` or `output` has run: the mean, variance, weight and bias that were used.
    """

    __slots__ = ("bias", "eps", "from_batch", "momentum", "running", "statistics", "weight")
    weight: Tensor | None
    bias: Tensor | None
    running: tuple[Any, Any, Any]
    statistics: Any
    from_batch: bool
    eps: float
    momentum: float

    @staticmethod
    def of(norm: Any, features: Tensor, channels: int) -> NormCall | None:
        """For an input of `channels`, and otherwise like `features`. None if the module itself must be called."""
        kind = type(norm)
        if (kind is not nn.BatchNorm1d and (kind is not SynchronizedNorm or norm.training)) or not is_unobserved(norm):
            return None
        learned, buffers = norm._parameters, norm._buffers
        if len(learned) != 2 or len(buffers) != 3:  # Pruned or reparametrised.
            return None
        weight, bias = learned.get("weight"), learned.get("bias", False)
        mean, variance = buffers["running_mean"], buffers["running_var"]
        if not are_plain(features, weight, bias, mean, variance) or "weight" not in learned:
            return None
        if features.dtype not in _FLOATS or channels != norm.num_features or not _has_kernels(features.device):
            return None
        call = NormCall()
        call.weight, call.bias, call.statistics = weight, bias, None
        call.eps, call.momentum, call.from_batch = norm.eps, norm.momentum, norm.training or mean is None
        if not call.from_batch:
            call.running = (mean, variance, None)
        elif call.momentum is None:  # A cumulative average needs the count on the host.
            return None
        elif norm.training and norm.track_running_stats:
            call.running = (mean, variance, buffers["num_batches_tracked"])
        else:
            call.running = (None, None, None)
        return call if type(call.eps) is float and type(call.momentum) in (float, int, type(None)) else None

    def measure(self, features: Tensor) -> None:
        """Does all that depends on the module's state or changes it, so that `output` can come at any later time."""
        if self.from_batch:
            arguments = (features, self.weight, self.bias, None, *self.running, self.eps, *LINEAR, self.momentum)
            self.statistics = TORCH.run(BATCH, (*arguments, (False, True)))[1]
        else:
            self.statistics = self._known_statistics()
        # Only gradients still go to the parameters.
        self.weight, self.bias = (_if_learning(parameter) for parameter in (self.weight, self.bias))

    def output(self, features: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
        """activation(norm(features) + residual), for a plain residual of the features' shape, dtype and device."""
        weight, bias = self.weight, self.bias
        if is_grad_enabled():
            for tensor in (features, weight, bias, residual):
                if tensor is not None and tensor.requires_grad:
                    return _apply(features, weight, bias, residual, self, activation)
        if self.statistics is None and not self.from_batch:
            return TORCH.run(KNOWN, (features, *self.running[:2], weight, bias, residual, self.eps, *activation))
        return self._compute(features, residual, activation)

    def output_by_torch(self, features: Tensor) -> Tensor:
        """After `measure`, for a compiler, which cannot follow the kernels."""
        mean, variance, *learned = self.statistics.to(_wide(features))
        weight, bias = (_carrying(value, source) for value, source in zip(learned, (self.weight, self.bias)))
        if self.from_batch:
            mean = variance = None
        return torch.batch_norm(features, weight, bias, mean, variance, self.from_batch, 0.0, self.eps, False)

    def _known_statistics(self) -> Tensor:
        mean, variance, _ = self.running
        with torch.no_grad(), torch.autocast(mean.device.type, enabled=False):
            weight = torch.ones_like(mean) if self.weight is None else self.weight
            return torch.stack([mean, variance, weight, torch.zeros_like(mean) if self.bias is None else self.bias])

    def _compute(self, features: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
        if self.statistics is None:
            if self.from_batch:
                arguments = (features, self.weight, self.bias, residual, *self.running, self.eps, *activation)
                output, self.statistics = TORCH.run(BATCH, (*arguments, self.momentum))
                return output
            self.statistics = self._known_statistics()
        return TORCH.run(OUTPUT, (features, self.statistics, residual, self.eps, *activation))


def _if_learning(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is not None and parameter.requires_grad else None


def _wide(features: Tensor) -> torch.dtype:
    return torch.promote_types(features.dtype, torch.float32)


def _carrying(value: Tensor, parameter: Tensor | None) -> Tensor:
    """`value`, with its gradient going to the parameter of which it is a copy."""
    return value if parameter is None else value + (parameter - parameter.detach()).to(value.dtype)


class fatops_batch_norm_rows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Any, bias: Any, residual: Any, call: NormCall, activation: Activation
    ) -> Tensor:
        output = call._compute(features, residual, activation)
        ctx.save_for_backward(features, weight, None if residual is None or activation is LINEAR else output)
        ctx.statistics, ctx.attributes = call.statistics, (call.eps, *activation, call.from_batch)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        features, weight, output = ctx.saved_tensors
        is_plain = is_plain_backward(grad, features)
        return (*norm_gradients(ctx, grad, features, weight, output, ctx.needs_input_grad, is_plain), None, None)


def is_plain_backward(grad: Tensor, saved: Tensor) -> bool:
    """Whether a backward pass may go straight to the kernels."""
    return not is_grad_enabled() and are_plain(grad, saved) and not is_vectorized(grad) and not grad._is_zerotensor()


def norm_gradients(
    ctx: Any, grad: Tensor, features: Tensor, weight: Any, output: Any, wanted: Sequence[bool], is_plain: bool
) -> Sequence[Any]:
    """Those of the features, the weight, the bias and the residual. `ctx` has the statistics and the attributes."""
    if not is_plain:
        return _backward_by_torch(grad, features, weight, output, ctx.statistics, ctx.attributes, wanted)
    if wanted[3] and output is None:  # With no activation, the residual's gradient needs no copy.
        return (*norm_gradients(ctx, grad, features, weight, None, (*wanted[:3], False), True)[:3], grad)
    return TORCH.run(BACKWARD, (grad, features, ctx.statistics, output, *ctx.attributes, wanted))


def _backward_by_torch(
    grad: Tensor, features: Tensor, weight: Any, output: Any, statistics: Tensor, attributes: Any, wanted: Any
) -> list[Tensor | None]:
    """For second derivatives, and for whatever watches a backward pass."""
    eps, activation, slope, from_batch = attributes
    wide = _wide(features)
    mean, variance, scale, bias = statistics.to(wide)
    rows, inverse = features.to(wide), (variance + eps).rsqrt()
    if activation != "linear":
        if output is None:
            output = torch.addcmul(bias, rows.detach() - mean, inverse * scale).to(features.dtype)
        grad = torch.where(output <= 0, grad * slope if slope else torch.zeros_like(grad), grad)
    gradients = torch.ops.aten.native_batch_norm_backward(
        grad.to(wide), rows, _carrying(scale, weight), mean, variance, mean, inverse, from_batch, eps, [True] * 3
    )
    return [gradient if flag else None for gradient, flag in zip((*gradients, grad), wanted)]


_apply = direct_apply(fatops_batch_norm_rows)
