"""Multilinear interpolation."""

from __future__ import annotations

from typing import Any

import torch

from fatops._for_dropins import expect_kind
from fatops.sparse import SparseTensor

from .MinkowskiCommon import Function, MinkowskiModuleBase
from .MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey, listed_corners
from .MinkowskiSparseTensor import tensor_at

__all__ = ["MinkowskiInterpolation", "MinkowskiInterpolationFunction"]


def _sample_and_list(x: SparseTensor, points: torch.Tensor) -> tuple[torch.Tensor, ...]:
    links = x.manager.corner_links(points, x.key, x.dtype)
    return (links.gather(x.features), *listed_corners(links))


class MinkowskiInterpolation(MinkowskiModuleBase):
    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map = return_kernel_map
        self.return_weights = return_weights

    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> Any:
        expect_kind("the input", input, SparseTensor)
        if not self.return_kernel_map and not self.return_weights:
            return input.sample(tfield)
        features, rows, points, weights = _sample_and_list(input, tfield)
        extras = [((rows, points), self.return_kernel_map), (weights, self.return_weights)]
        return (features, *(extra for extra, wanted in extras if wanted))


class MinkowskiInterpolationFunction(Function):
    @staticmethod
    def apply(
        input_features: torch.Tensor,
        tfield: torch.Tensor,
        in_coordinate_map_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager,
    ) -> tuple[torch.Tensor, ...]:
        return _sample_and_list(tensor_at(input_features, in_coordinate_map_key, coordinate_manager), tfield)
