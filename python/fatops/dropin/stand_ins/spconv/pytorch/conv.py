"""The convolutions of version 2.3.8, whose weights are [C_out, k1 .. kD, C_in]."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from fatops._for_dropins import Route

from .. import constants
from ._convolution import Convolution, Inverse, Regular, Submanifold, Transposed
from ._pairs import expect_new_key, find_pairs, saved_for_inverse
from .core import IndiceData, SparseConvTensor

# Where older checkpoints have the axis of the output channels.
_OUTPUT_AXES = {"RSKC": -2, "RSCK": -1}


def _convert_saved(axis: int, is_product: bool, state: dict[str, Any], prefix: str, *others: Any) -> None:
    saved = state.get(prefix + "weight")
    if saved is not None and saved.ndim > 2:
        moved = saved.movedim(axis, 0)
        # A product reads the memory as [C_in, C_out] in every layout.
        state[prefix + "weight"] = saved.reshape(moved.shape) if is_product else moved


class SparseConvolution(Convolution):
    """A key that a layer saves is seen only by the layers after it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.conv1x1 and not self.subm and any(self.padding):
            raise ValueError(f"padding must be 0 where kernel_size and stride are 1, got {self.padding}")
        layout = constants.SAVED_WEIGHT_LAYOUT
        if layout not in ("", "KRSC", *_OUTPUT_AXES):
            raise ValueError(f"SPCONV_SAVED_WEIGHT_LAYOUT must be KRSC, RSKC or RSCK, got {layout!r}")
        if layout in _OUTPUT_AXES:
            # A hook, because MMDetection3D replaces the method that loads, on a base class.
            self._register_load_state_dict_pre_hook(
                functools.partial(_convert_saved, _OUTPUT_AXES[layout], self.conv1x1)
            )

    def _is_product(self) -> bool:
        return self.subm or self.inverse or max(self.stride) == 1

    def _weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, *self.kernel_size, self.in_channels)

    def _matrices(self, weight: Tensor, route: Route) -> Tensor:
        return weight.reshape(self.out_channels, self._volume, self.in_channels).permute(1, 2, 0)

    def _plan(self, x: SparseConvTensor, trains: bool) -> tuple[SparseConvTensor, Route]:
        if self.inverse:
            saved = saved_for_inverse(self, x)
            self._expect_fit(saved, x, saved.dilation)
            return x._moved(saved.input, saved.spatial_shape), saved.route.backwards()
        known = x.indice_dict.get(self.indice_key)
        if known is not None and known.is_subm and self.subm:
            self._expect_fit(known, x, self.dilation)
            return x.replace_feature(x._features), known.route
        expect_new_key(self, x)
        data = find_pairs(self, x, trains)
        return x._after(data, self.indice_key), data.route

    def _expect_fit(self, saved: IndiceData, x: SparseConvTensor, dilation: list[int]) -> None:
        expected = (saved.ksize, saved.dilation, list(saved.out_spatial_shape), saved.route.output_rows)
        given = (self.kernel_size, dilation, list(x.spatial_shape), x.indices.shape[0])
        if given != expected:
            raise ValueError(
                f"kernel_size, dilation, spatial_shape and the number of rows must be {expected}, as saved under the "
                f"indice_key {self.indice_key!r}, got {given}"
            )


class SubMConv1d(Submanifold, SparseConvolution):
    ndim = 1


class SparseConv1d(Regular, SparseConvolution):
    ndim = 1


class SparseConvTranspose1d(Transposed, SparseConvolution):
    ndim = 1


class SparseInverseConv1d(Inverse, SparseConvolution):
    ndim = 1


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


class SubMConv4d(Submanifold, SparseConvolution):
    ndim = 4


class SparseConv4d(Regular, SparseConvolution):
    ndim = 4


class SparseConvTranspose4d(Transposed, SparseConvolution):
    ndim = 4


class SparseInverseConv4d(Inverse, SparseConvolution):
    ndim = 4
