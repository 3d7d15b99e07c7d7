"""`BatchNorm1d` through the library's kernels, with a residual and an activation in the same pass."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from fatops import _native
from fatops._backends.tensors import TORCH, direct_apply
from fatops._backends.tracing import are_plain, is_compiling, is_vectorized, route
from fatops._images import selected_image
from fatops._ops.normalize_rows import BACKWARD, BATCH, KNOWN, OUTPUT
from fatops.sparse._inner import GLOBAL_HOOKS, LINEAR, Activation, plain_state
from fatops.sparse._synchronized import SynchronizedNorm

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FORWARDS = {kind: kind.forward for kind in (nn.BatchNorm1d, SynchronizedNorm)}


@functools.lru_cache(maxsize=None)
def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda":
        return dtype in _FLOATS and selected_image("sparse_conv", str(device)).kind != "cpu"
    return dtype in _FLOATS and device.type == "cpu"


class NormCall:
    """One call of a norm, with the module's state as it was then. `of` makes one.

    Attributes:
        arrays: The weight and the bias; then the running mean and variance and the count of batches, where the call
            reads or updates them.
        frozen: Whether it normalises with the running statistics.
        statistics: [4, C], once `measure` or `output` has run: the mean, variance, weight and bias that were used.
    """

    __slots__ = ("arrays", "channels", "eps", "frozen", "momentum", "statistics")
    arrays: tuple[Any, Any, Any, Any, Any]
    channels: int
    eps: float
    frozen: bool
    momentum: float
    statistics: Any

    @staticmethod
    def of(norm: Any, features: Tensor, channels: int) -> NormCall | None:
        """For an input of `channels`, and otherwise like `features`. None if the module itself must be called."""
        call = None if is_compiling() or any(GLOBAL_HOOKS) else NormCall.read(norm)
        if call is None or call.channels != channels or route(5, 5, (features, *call.arrays)) is None:
            return None
        return call if has_kernels(features.device, features.dtype) else None

    @staticmethod
    def read(norm: Any) -> NormCall | None:
        """As `of`, for a caller that looks at the tensors and the global hooks itself."""
        kind = type(norm)
        forward = _FORWARDS.get(kind)
        own = None if forward is None or (kind is SynchronizedNorm and norm.training) else plain_state(norm, forward)
        if own is None:
            return None
        call, learned, buffers, training = NormCall(), own["_parameters"], own["_buffers"], own["training"]
        try:
            weight, bias = learned["weight"], learned["bias"]
            mean, variance, count = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        except KeyError:  # Pruned or reparametrised.
            return None
        call.channels, call.eps, call.momentum, call.statistics = own["num_features"], own["eps"], own["momentum"], None
        call.frozen = not training and mean is not None
        if call.frozen:
            call.arrays, call.momentum = (weight, bias, mean, variance, None), 0.0
        elif training and own["track_running_stats"]:
            call.arrays = (weight, bias, mean, variance, count)
        else:
            call.arrays = (weight, bias, None, None, None)
        # A momentum of None is a cumulative average, which needs the count on the host.
        return call if type(call.eps) is float and type(call.momentum) in (float, int) else None

    def measure(self, features: Tensor) -> None:
        """Does all that depends on the module's state or changes it, so that `output` can come at any later time."""
        self.statistics = self._run(features, None, LINEAR, (False, True))[1]
        # Only gradients still go to the parameters.
        self.arrays = (_if_learning(self.arrays[0]), _if_learning(self.arrays[1]), None, None, None)

    def output(self, features: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
        """activation(norm(features) + residual), for a plain residual of the features' shape, dtype and device."""
        weight, bias, mean, variance, _ = self.arrays
        if is_grad_enabled():
            for tensor in (features, weight, bias, residual):
                if tensor is not None and tensor.requires_grad:
                    return _apply(features, weight, bias, residual, self, activation)
        if self.frozen and self.statistics is None:
            arguments = (features, mean, variance, weight, bias, residual, self.eps, *activation)
            return _native.run(TORCH, KNOWN.index, arguments)
        return self._compute(features, residual, activation)

    def recorded_output(
        self, features: Tensor, weight: Any, bias: Any, residual: Any, activation: Activation
    ) -> Tensor:
        """The output again, with its parameters' gradients going to `weight` and `bias`."""
        return _apply(features, weight, bias, residual, self, activation)

    def output_by_torch(self, features: Tensor) -> Tensor:
        """After `measure`, for a compiler, which cannot follow the kernels."""
        mean, variance, *learned = self.statistics.to(_wide(features))
        weight, bias = (_carrying(value, source) for value, source in zip(learned, self.arrays))
        if not self.frozen:
            mean = variance = None
        return torch.batch_norm(features, weight, bias, mean, variance, not self.frozen, 0.0, self.eps, False)

    def _run(self, features: Tensor, residual: Tensor | None, activation: Activation, wanted: Any) -> Any:
        arguments = (features, residual, *self.arrays, self.eps, *activation, self.frozen, self.momentum, wanted)
        return _native.run(TORCH, BATCH.index, arguments)

    def _compute(self, features: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
        if self.statistics is not None:
            return _native.run(TORCH, OUTPUT.index, (features, self.statistics, residual, self.eps, *activation))
        output, self.statistics = self._run(features, residual, activation, None)
        return output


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
        ctx.statistics, ctx.attributes = call.statistics, (call.eps, *activation, call.frozen)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        features, weight, output = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if not is_plain_backward(grad, features):
            return (
                *_backward_by_torch(grad, features, weight, output, ctx.statistics, ctx.attributes, wanted),
                None,
                None,
            )
        passes_on = wanted[3] and output is None  # With no activation, the residual's gradient needs no copy.
        flags = (*wanted[:3], False) if passes_on else wanted
        gradients = _native.run(TORCH, BACKWARD.index, (grad, features, ctx.statistics, output, *ctx.attributes, flags))
        return (*gradients[:3], grad if passes_on else gradients[3], None, None)


def is_plain_backward(grad: Tensor, saved: Tensor) -> bool:
    """Whether a backward pass may go straight to the kernels."""
    return not is_grad_enabled() and are_plain(grad, saved) and not is_vectorized(grad) and not grad._is_zerotensor()


def _backward_by_torch(
    grad: Tensor, features: Tensor, weight: Any, output: Any, statistics: Tensor, attributes: Any, wanted: Any
) -> list[Tensor | None]:
    """For second derivatives, and for whatever watches a backward pass."""
    eps, activation, slope, frozen = attributes
    wide = _wide(features)
    mean, variance, scale, bias = statistics.to(wide)
    rows, inverse = features.to(wide), (variance + eps).rsqrt()
    if activation != "linear":
        if output is None:
            output = torch.addcmul(bias, rows.detach() - mean, inverse * scale).to(features.dtype)
        grad = torch.where(output <= 0, grad * slope if slope else torch.zeros_like(grad), grad)
    gradients = torch.ops.aten.native_batch_norm_backward(
        grad.to(wide), rows, _carrying(scale, weight), mean, variance, mean, inverse, not frozen, eps, [True] * 3
    )
    return [gradient if flag else None for gradient, flag in zip((*gradients, grad), wanted)]


_apply = direct_apply(fatops_batch_norm_rows)
