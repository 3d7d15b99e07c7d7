"""The three convolutions. They are siblings, because projects' initialisers tell them apart with `isinstance`."""

from __future__ import annotations

from typing import Any

import torch

from fatops import sparse
from fatops.sparse.functional import convolve

from ._enums import ConvolutionMode
from .MinkowskiCommon import Function
from .MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey, target_of
from .MinkowskiKernelGenerator import KernelGenerator, WindowedLayer, generator_of
from .MinkowskiSparseTensor import features_of, tensor_at

__all__ = [
    "MinkowskiConvolution",
    "MinkowskiConvolutionFunction",
    "MinkowskiConvolutionTranspose",
    "MinkowskiConvolutionTransposeFunction",
    "MinkowskiGenerativeConvolutionTranspose",
]


class MinkowskiConvolutionBase(WindowedLayer, sparse.Convolution):
    is_transpose = transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        generator = generator_of(kernel_generator, kernel_size, stride, dilation, dimension, expand_coordinates)
        window, transposed = generator.window(), is_transpose
        super().__init__(in_channels, out_channels, window, bias=bias, transposed=transposed, expand=expand_coordinates)
        self._keep(generator)
        self.is_transpose = is_transpose
        self.convolution_mode = convolution_mode
        self.use_mm = window.is_pointwise

    def reset_parameters(self, is_transpose: bool | None = None) -> None:
        transposed = self.transposed if is_transpose is None else is_transpose
        self._draw_parameters(self.out_channels if transposed else self.in_channels)

    def forward(self, input: Any, coordinates: Any = None) -> Any:
        onto = None if coordinates is None else target_of(coordinates)
        return convolve(input, self.kernel, self.bias, self.window, self.transposed, self.expand, onto)


class _OneDirection(MinkowskiConvolutionBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        first = (in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator)
        super().__init__(*first, self.is_transpose, expand_coordinates, convolution_mode, dimension)


class MinkowskiConvolution(_OneDirection):
    pass


class MinkowskiConvolutionTranspose(_OneDirection):
    is_transpose = transposed = True


class MinkowskiGenerativeConvolutionTranspose(_OneDirection):
    is_transpose = transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shape = (kernel_size, stride, dilation)
        super().__init__(in_channels, out_channels, *shape, bias, kernel_generator, True, convolution_mode, dimension)


class MinkowskiConvolutionFunction(Function):
    _transposed = False

    @classmethod
    def apply(
        cls,
        input_features: torch.Tensor,
        kernel_weights: torch.Tensor,
        kernel_generator: KernelGenerator,
        convolution_mode: ConvolutionMode,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None,
        coordinate_manager: CoordinateManager,
    ) -> torch.Tensor:
        x = tensor_at(input_features, in_coordinate_map_key, coordinate_manager)
        window, expand = kernel_generator.window(), kernel_generator.expand_coordinates
        result = convolve(x, kernel_weights, None, window, cls._transposed, expand, target_of(out_coordinate_map_key))
        return features_of(result, out_coordinate_map_key)


class MinkowskiConvolutionTransposeFunction(MinkowskiConvolutionFunction):
    _transposed = True
