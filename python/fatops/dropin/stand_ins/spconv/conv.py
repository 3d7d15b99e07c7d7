"""The convolutions of version 1.2.1, whose weights are [k1 .. kD, C_in, C_out]."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fatops._for_dropins import Route

from .pytorch._convolution import Convolution, Inverse, Regular, Submanifold, Transposed
from .pytorch._pairs import find_pairs, saved_for_inverse
from .pytorch.core import SparseConvTensor


class SparseConvolution(Convolution):
    """All its tensors share one `indice_dict`, and a layer that finds its key there takes those pairs unchecked."""

    def __init__(self, *arguments: Any, use_hash: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.use_hash = use_hash

    def _weight_bound(self, bias_bound: float) -> float:
        return bias_bound * (self.out_channels / self.kernel_size[0]) ** -0.5

    def _weight_shape(self) -> tuple[int, ...]:
        return (*self.kernel_size, self.in_channels, self.out_channels)

    def _matrices(self, weight: Tensor, route: Route) -> Tensor:
        matrices = weight.reshape(self._volume, self.in_channels, self.out_channels)
        if route.volume > self._volume or (self.inverse and route.volume != self._volume):
            raise ValueError(
                f"kernel_size must have the {route.volume} taps of the layer that saved the indice_key "
                f"{self.indice_key!r}, got {self.kernel_size}"
            )
        return matrices if route.volume == self._volume else matrices[: route.volume]

    def _plan(self, x: SparseConvTensor, trains: bool) -> tuple[SparseConvTensor, Route]:
        if self.inverse:
            saved = saved_for_inverse(self, x)
            return x._moved(saved.input, saved.spatial_shape), saved.route.backwards()
        data = x.indice_dict.get(self.indice_key)
        if data is None:
            data = find_pairs(self, x, trains)
            if self.indice_key is not None:
                x.indice_dict[self.indice_key] = data
        return x._moved(data.output, x.spatial_shape if self.subm else data.out_spatial_shape), data.route


class SubMConv2d(Submanifold, SparseConvolution):
    ndim = 2


class SparseConv2d(Regular, SparseConvolution):
    ndim = 2


class SparseConvTranspose2d(Transposed, SparseConvolution):
    ndim = 2


class SparseInverseConv2d(Inverse, SparseConvolution):
    ndim = 2


class SubMConv3d(Submanifold, SparseConvolution):
    ndim = 3


class SparseConv3d(Regular, SparseConvolution):
    ndim = 3


class SparseConvTranspose3d(Transposed, SparseConvolution):
    ndim = 3


class SparseInverseConv3d(Inverse, SparseConvolution):
    ndim = 3
