"""The two blocks of ResNet. The order of the children fixes both the checkpoints' keys and the seeded weights."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import nn

from fatops._for_dropins import fused_layers, is_unobserved

from .. import MinkowskiNonlinearity
from ..MinkowskiConvolution import MinkowskiConvolution
from ..MinkowskiNormalization import MinkowskiBatchNorm

ReLU = vars(MinkowskiNonlinearity)["MinkowskiReLU"]
_CONVOLUTION_FORWARD = MinkowskiConvolution.forward


def _fused(conv: Any, norm: Any, relu: Any, x: Any, residual: Any = None) -> Any:
    """None if the layers must be called one by one. Projects replace them."""
    return fused_layers(conv, norm, relu, x, residual) if type(conv).forward is _CONVOLUTION_FORWARD else None


class _Residual(nn.Module):
    relu: nn.Module
    downsample: Any
    _layers: ClassVar[tuple[tuple[str, str], ...]]
    """The names of each convolution and its norm."""

    def forward(self, x: Any) -> Any:
        relu, downsample = self.relu, self.downsample
        y, conv, norm = self._before_last_layer(x)
        branch = _fused(conv, norm, relu, y, x) if downsample is None else _fused(conv, norm, None, y)
        if branch is None:
            y = conv(y)
            y = norm(y)
            return self._join(y, x)
        if downsample is None:
            return branch
        del y
        # The shortcut comes last, so it is its norm that takes the sum and the activation.
        is_usual = type(downsample) is nn.Sequential and len(downsample) == 2 and is_unobserved(downsample)
        result = _fused(downsample[0], downsample[1], relu, x, branch) if is_usual else None
        return self._join(branch, x) if result is None else result

    def _before_last_layer(self, x: Any) -> tuple[Any, nn.Module, nn.Module]:
        relu, layers = self.relu, [(getattr(self, conv), getattr(self, norm)) for conv, norm in self._layers]
        for conv, norm in layers[:-1]:
            y = _fused(conv, norm, relu, x)
            x = relu(norm(conv(x))) if y is None else y
        return (x, *layers[-1])

    def _join(self, branch: Any, x: Any) -> Any:
        branch += x if self.downsample is None else self.downsample(x)
        return self.relu(branch)


class BasicBlock(_Residual):
    expansion = 1
    _layers = (("conv1", "norm1"), ("conv2", "norm2"))

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.conv1 = MinkowskiConvolution(inplanes, planes, 3, stride, dilation, dimension=dimension)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = MinkowskiConvolution(planes, planes, 3, 1, dilation, dimension=dimension)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.relu = ReLU(inplace=True)
        self.downsample = downsample


class Bottleneck(_Residual):
    expansion = 4
    _layers = (("conv1", "norm1"), ("conv2", "norm2"), ("conv3", "norm3"))

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.conv1 = MinkowskiConvolution(inplanes, planes, 1, dimension=dimension)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = MinkowskiConvolution(planes, planes, 3, stride, dilation, dimension=dimension)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv3 = MinkowskiConvolution(planes, planes * self.expansion, 1, dimension=dimension)
        self.norm3 = MinkowskiBatchNorm(planes * self.expansion, momentum=bn_momentum)
        self.relu = ReLU(inplace=True)
        self.downsample = downsample
