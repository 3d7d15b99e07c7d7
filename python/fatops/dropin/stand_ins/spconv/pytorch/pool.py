"""Pooling over the windows of a regular convolution, or over each batch item."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops._for_dropins import Route, as_int, as_ints, expect_shape, reduce_sites
from fatops.sparse import RowLinks

from ._pairs import expect_new_key, find_pairs, volume_of
from .core import SparseConvTensor, expect_sparse
from .modules import SparseModule


class _Maximum(torch.autograd.Function):
    """Every input that equals a window's result gets its whole gradient."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, route: Route) -> Tensor:
        output = reduce_sites(features, route, "max").relu_()
        windows = route.pairs.transpose().neighbors
        # A copy of the output, which an activation may overwrite.
        ctx.save_for_backward(features, _padded(output), windows if route.reads is None else route.reads.copy(windows))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        features, output, windows = ctx.saved_tensors
        grad = _padded(grad.to(torch.promote_types(grad.dtype, torch.float32)))
        total = grad.new_zeros(features.shape)
        for rows in windows.long().unbind(1):
            total = total + grad[rows].masked_fill(output[rows] != features, 0)
        return total.to(features.dtype), None


def _padded(rows: Tensor) -> Tensor:
    """With a last row of zeros, which an absent link's -1 picks."""
    return torch.nn.functional.pad(rows, [0, 0, 0, 1])


class _Pooling(SparseModule):
    ndim: int
    subm = False

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Any = None,
        algo: Any = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.kernel_size = as_ints("kernel_size", kernel_size, self.ndim, 1)
        self.stride = as_ints("stride", kernel_size if stride is None else stride, self.ndim, 1)
        self.padding = as_ints("padding", padding, self.ndim)
        self.dilation = as_ints("dilation", dilation, self.ndim, 1)
        self.indice_key, self.algo, self.record_voxel_count = indice_key, algo, record_voxel_count
        volume_of(self.kernel_size)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", "padding", "dilation"))

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        expect_sparse(input)
        expect_new_key(self, input)
        data = find_pairs(self, input, False)
        output = input._after(data, self.indice_key)
        output.features = self._reduce(input.features, data.route)
        return output

    def _reduce(self, features: Tensor, route: Route) -> Tensor:
        raise NotImplementedError


class SparseMaxPool(_Pooling):
    """The largest of 0 and the inputs that are present."""

    def _reduce(self, features: Tensor, route: Route) -> Tensor:
        if torch.is_grad_enabled() and features.requires_grad:
            return _Maximum.apply(features, route)
        return reduce_sites(features, route, "max").relu_()


class SparseAvgPool(_Pooling):
    """The mean of the inputs that are present."""

    def _reduce(self, features: Tensor, route: Route) -> Tensor:
        return reduce_sites(features, route, "mean")


class _GlobalPooling(SparseModule):
    """Gives a plain [batch_size, C], with 0 for an empty batch item."""

    _reduction: str

    def forward(self, input: SparseConvTensor) -> Tensor:
        expect_sparse(input)
        expect_shape(input.features, len(input.indices), None)
        items = RowLinks.of_index(input.indices[:, 0], as_int("batch_size", input.batch_size, 1))
        return items.scatter(input.features, self._reduction)


class SparseGlobalMaxPool(_GlobalPooling):
    _reduction = "max"


class SparseGlobalAvgPool(_GlobalPooling):
    _reduction = "mean"


class SparseMaxPool1d(SparseMaxPool):
    ndim = 1


class SparseMaxPool2d(SparseMaxPool):
    ndim = 2


class SparseMaxPool3d(SparseMaxPool):
    ndim = 3


class SparseMaxPool4d(SparseMaxPool):
    ndim = 4


class SparseAvgPool1d(SparseAvgPool):
    ndim = 1


class SparseAvgPool2d(SparseAvgPool):
    ndim = 2


class SparseAvgPool3d(SparseAvgPool):
    ndim = 3
