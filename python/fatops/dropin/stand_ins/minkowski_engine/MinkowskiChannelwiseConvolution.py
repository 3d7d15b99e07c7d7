"""Convolutions in which each channel reads only itself."""

from __future__ import annotations

from typing import Any

from fatops import sparse

from .MinkowskiKernelGenerator import KernelGenerator, WindowedLayer, generator_of

__all__ = ["MinkowskiChannelwiseConvolution", "MinkowskiDepthwiseConvolution"]


class _Channelwise(WindowedLayer, sparse.ChannelwiseConvolution):
    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        generator = generator_of(kernel_generator, kernel_size, stride, dilation, dimension)
        super().__init__(in_channels, generator.window(), bias=bias)
        self._keep(generator)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        """There are as many channels in as out, so the direction changes nothing."""
        super().reset_parameters()

    def forward(self, input: Any, coords: Any = None) -> Any:
        return super().forward(input)


class MinkowskiChannelwiseConvolution(_Channelwise):
    pass


class MinkowskiDepthwiseConvolution(_Channelwise):
    """The same layer, as ConvNeXt V2's fork of the original names it."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: Any = None,
        dimension: int | None = None,
        use_cuda_kernel: bool = True,
    ) -> None:
        super().__init__(in_channels, kernel_size, stride, dilation, bias, kernel_generator, dimension)
