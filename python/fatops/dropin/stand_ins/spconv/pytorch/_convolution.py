"""What the convolutions of versions 1 and 2 have in common. They differ in their weights' layout and their keys."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from fatops._for_dropins import Route, Tail, as_int, as_ints, convolve_sites, multiply_rows

from ._pairs import volume_of
from .core import SparseConvTensor, expect_sparse
from .modules import SparseModule


class Convolution(SparseModule):
    """A subclass gives the weight's shape, `_matrices` and `_plan`."""

    bias: nn.Parameter | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: Any = None,
        fp32_accum: Any = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if groups != 1:
            raise ValueError(f"groups must be 1, got {groups!r}")
        self.ndim = as_int("ndim", ndim, 1)
        self.in_channels = as_int("in_channels", in_channels, 1)
        self.out_channels = as_int("out_channels", out_channels, 1)
        self.kernel_size = as_ints("kernel_size", kernel_size, ndim, 1)
        self.stride = as_ints("stride", stride, ndim, 1)
        self.padding = as_ints("padding", padding, ndim)
        self.dilation = as_ints("dilation", dilation, ndim, 1)
        self.output_padding = as_ints("output_padding", output_padding, ndim, 0)
        self.groups, self.subm, self.transposed, self.inverse = groups, subm, transposed, inverse
        self.indice_key, self.algo, self.fp32_accum = indice_key, algo, fp32_accum
        self.record_voxel_count, self.large_kernel_fast_algo = record_voxel_count, large_kernel_fast_algo
        self._volume = volume_of(self.kernel_size)
        self.conv1x1 = self._volume == 1 and self._is_product()
        self.weight = nn.Parameter(torch.empty(self._weight_shape()))
        self.register_parameter("bias", nn.Parameter(torch.empty(self.out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self._volume * self.in_channels) ** -0.5
        weight_bound = self._weight_bound(bound)
        nn.init.uniform_(self.weight, -weight_bound, weight_bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "indice_key")
        words = [f"{self.in_channels}, {self.out_channels}", *(f"{name}={getattr(self, name)!r}" for name in names)]
        return ", ".join(words) + (", bias=False" if self.bias is None else "")

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        return self._forward_with(input, ())[0]

    def _forward_with(self, x: SparseConvTensor, following: Sequence[Any]) -> tuple[SparseConvTensor, int]:
        """Also applies as many of the `following` modules as can join it, and says how many."""
        expect_sparse(x)
        features, weight, bias = x._features, self.weight, self.bias
        if self.conv1x1:
            # The original reads the memory as [C_in, C_out] in every layout, and checkpoints were trained so.
            matrix = weight.reshape(self.in_channels, self.out_channels)
            return x.replace_feature(multiply_rows(features, matrix, bias)), 0
        y, route = self._plan(x, weight.requires_grad and torch.is_grad_enabled())
        matrices = self._matrices(weight, route)
        tail = Tail.of(following, features, route.output_rows, self.out_channels) if following else None
        if tail is None:
            y._features = convolve_sites(features, matrices, bias, route)
            return y, 0
        y._features = tail.after_convolution(features, matrices, bias, route)
        return y, tail.modules

    # `SparseSequential` may call `_forward_with` in the place of this `forward`, and of no subclass's.
    _joining_forward = forward

    def _is_product(self) -> bool:
        """Whether a kernel of one cell is a matrix product on the input's rows."""
        return True

    def _weight_bound(self, bias_bound: float) -> float:
        return bias_bound

    def _weight_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _matrices(self, weight: Tensor, route: Route) -> Tensor:
        """A view [K, C_in, C_out]."""
        raise NotImplementedError

    def _plan(self, x: SparseConvTensor, trains: bool) -> tuple[SparseConvTensor, Route]:
        """The output, still with the input's features, and the way to it."""
        raise NotImplementedError


class Regular(Convolution):
    """The constructor of the layers whose class fixes `ndim` and the kind."""

    _kind: Sequence[str] = ()

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: Any = None,
        fp32_accum: Any = None,
        *unused: Any,
        **options: Any,
    ) -> None:
        options.update(dict.fromkeys(self._kind, True), indice_key=indice_key, algo=algo, fp32_accum=fp32_accum)
        super().__init__(
            self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, **options
        )


class Submanifold(Regular):
    _kind = ("subm",)


class Transposed(Regular):
    _kind = ("transposed",)


class Inverse(Regular):
    _kind = ("inverse",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: Any,
        bias: bool = True,
        *others: Any,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, 1, 0, 1, 1, bias, indice_key, *others, **options)
