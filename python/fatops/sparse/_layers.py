"""The layers. Their parameters have MinkowskiEngine's names, shapes and initial values, so its checkpoints load."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from fatops._arguments import as_int
from fatops.sparse import functional
from fatops.sparse._batch_norm import NormCall
from fatops.sparse._deferred import Deferred
from fatops.sparse._inner import LINEAR, RELU, Activation, activation_of, is_unobserved
from fatops.sparse._links import expect_reduction
from fatops.sparse._synchronized import SynchronizedNorm
from fatops.sparse._tensor import Rows, Self, SparseTensor, expect_kind
from fatops.sparse._window import Window
from fatops.sparse.functional import Target, expect_channels


def _window(kernel_size: Any, stride: Any, dilation: Any, dimension: int) -> Window:
    return kernel_size if isinstance(kernel_size, Window) else Window(dimension, kernel_size, stride, dilation)


class _Weighted(nn.Module):
    window: Window
    kernel: nn.Parameter
    bias: nn.Parameter | None

    def _make_parameters(self, shape: tuple[int, ...], bias: bool) -> None:
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, shape[-1])) if bias else None)

    def _draw_parameters(self, channels: int) -> None:
        bound = 1 / math.sqrt(channels * self.window.volume)
        with torch.no_grad():
            self.kernel.uniform_(-bound, bound)
            if self.bias is not None:
                self.bias.uniform_(-bound, bound)


class Convolution(_Weighted):
    """A submanifold, strided or transposed convolution; see `functional.convolve`.

    Args:
        kernel_size: An integer or one for each axis, like `stride` and `dilation`; or a `Window` in place of all three.
        transposed: Makes the grid finer, and lands on the manager's first map of that stride.
        expand: Puts the output on every cell that the window reaches.

    Attributes:
        kernel: [K, C_in, C_out], or [C_in, C_out] for a kernel size and stride of 1.
        bias: [1, C_out] or None.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        *,
        dimension: int = 3,
        transposed: bool = False,
        expand: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels, 1)
        self.out_channels = as_int("out_channels", out_channels, 1)
        self.window = _window(kernel_size, stride, dilation, dimension)
        self.transposed = transposed
        self.expand = expand
        shape = (self.in_channels, self.out_channels)
        self._make_parameters(shape if self.window.is_pointwise else (self.window.volume, *shape), bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._draw_parameters(self.out_channels if self.transposed else self.in_channels)

    def forward(self, x: SparseTensor, onto: Target = None) -> SparseTensor:
        return functional.convolve(x, self.kernel, self.bias, self.window, self.transposed, self.expand, onto)

    def extra_repr(self) -> str:
        flags = "".join(f", {name}=True" for name in ("transposed", "expand") if getattr(self, name))
        return f"{self.in_channels}, {self.out_channels}, {self.window}{flags}"


class ChannelwiseConvolution(_Weighted):
    """A convolution in which each channel reads only itself. `kernel` is [K, C], and `bias` [1, C]."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        *,
        dimension: int = 3,
    ) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels, 1)
        self.window = _window(kernel_size, stride, dilation, dimension)
        self._make_parameters((self.window.volume, self.in_channels), bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._draw_parameters(self.in_channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.convolve_channelwise(x, self.kernel, self.bias, self.window)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.window}"


class Pooling(nn.Module):
    """See `functional.pool`."""

    def __init__(
        self, reduction: str, kernel_size: Any, stride: Any = 1, dilation: Any = 1, *, dimension: int = 3
    ) -> None:
        super().__init__()
        self.reduction = expect_reduction(reduction)
        self.window = _window(kernel_size, stride, dilation, dimension)

    def forward(self, x: SparseTensor, onto: Target = None) -> SparseTensor:
        return functional.pool(x, self.window, self.reduction, onto)

    def extra_repr(self) -> str:
        return f"{self.reduction!r}, {self.window}"


class Unpooling(nn.Module):
    """See `functional.unpool`."""

    def __init__(
        self, kernel_size: Any, stride: Any = 1, dilation: Any = 1, *, dimension: int = 3, expand: bool = False
    ) -> None:
        super().__init__()
        self.window = _window(kernel_size, stride, dilation, dimension)
        self.expand = expand

    def forward(self, x: SparseTensor, onto: Target = None) -> SparseTensor:
        return functional.unpool(x, self.window, self.expand, onto)

    def extra_repr(self) -> str:
        return repr(self.window)


class GlobalPooling(nn.Module):
    """See `functional.global_pool`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = expect_reduction(reduction)

    def forward(self, x: Rows) -> SparseTensor:
        return functional.global_pool(x, self.reduction)

    def extra_repr(self) -> str:
        return repr(self.reduction)


class Pointwise(nn.Module):
    """Applies a module that treats the rows of [rows, C] one by one, such as an activation or dropout."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Self) -> Self:
        expect_kind("the input", x, Rows)
        module: Any = self._modules.get("module") or self.module
        activation = activation_of(module)
        return x.on(module(x.features), x.key) if activation is None else activate(x, activation, module.inplace)


def activate(x: Self, activation: Activation, in_place: bool) -> Self:
    """A ReLU or a leaky one. It joins a norm that is waiting for it."""
    joined = None if x._deferred is None else x._join_activation(activation, in_place)
    if joined is not None:
        return joined
    features = x._edit() if in_place else x._read()
    if activation is RELU:
        features = features.relu_() if in_place else features.relu()
    else:
        features = nn.functional.leaky_relu(features, activation[1], in_place)
    return x._alias() if in_place else x._sealed(features, x.key)


class Linear(nn.Module):
    """`torch.nn.Linear` on the features of each row."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, x: Self) -> Self:
        expect_kind("the input", x, Rows)
        linear = self.linear
        expect_channels(x, getattr(linear, "in_features", x.shape[1]))
        if type(linear) is nn.Linear and is_unobserved(linear):
            return x._sealed(linear.forward(x._read()), x.key)
        return x.on(linear(x.features), x.key)


class BatchNorm(nn.Module):
    """`BatchNorm1d` over all rows, with its arguments.

    If `synchronized`, training takes the statistics over every process of `process_group`, on GPUs and on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        synchronized: bool = False,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        arguments = (num_features, eps, momentum, affine, track_running_stats)
        self.bn = SynchronizedNorm(process_group, *arguments) if synchronized else nn.BatchNorm1d(*arguments)

    def forward(self, x: Self) -> Self:
        expect_kind("the input", x, Rows)
        norm, features = self._modules.get("bn") or self.bn, x._read()
        shape = features.shape
        call = NormCall.of(norm, features, shape[1]) if len(shape) == 2 else None
        if call is None or (shape[0] < 2 and not call.frozen):  # One row is PyTorch's to refuse.
            # Projects put other modules in its place.
            expect_channels(x, getattr(norm, "num_features", None) or shape[1])
            return x.on(norm(x.features), x.key)
        deferred = Deferred.start(norm, call, features, x._seal)
        if deferred is None:
            return x._sealed(call.output(features, None, LINEAR), x.key)
        return x._waiting_for(deferred, x.key)


class InstanceNorm(nn.Module):
    """See `functional.instance_norm`. `weight` and `bias` are [1, C]."""

    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = as_int("num_features", num_features, 1)
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Self) -> Self:
        return functional.instance_norm(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return str(self.num_features)
