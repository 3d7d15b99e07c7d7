"""The two blocks of ResNet. The order of the children fixes both the checkpoints' keys and the seeded weights."""

from __future__ import annotations

from typing import Any

from torch import nn

from fatops._for_dropins import normalize_and_activate

from .. import MinkowskiNonlinearity
from ..MinkowskiConvolution import MinkowskiConvolution
from ..MinkowskiNormalization import MinkowskiBatchNorm

ReLU = vars(MinkowskiNonlinearity)["MinkowskiReLU"]


class _Residual(nn.Module):
    relu: nn.Module
    downsample: nn.Module | None

    def forward(self, x: Any) -> Any:
        relu = self.relu
        branch, norm = self._branch(x, relu)
        return normalize_and_activate(norm, branch, relu, lambda: self._shortcut(x))

    def _branch(self, x: Any, relu: nn.Module) -> tuple[Any, nn.Module]:
        """The last convolution's result, and the norm that is to follow."""
        raise NotImplementedError

    def _shortcut(self, x: Any) -> Any:
        downsample = self.downsample
        return x if downsample is None else downsample(x)


class BasicBlock(_Residual):
    expansion = 1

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

    def _branch(self, x: Any, relu: nn.Module) -> tuple[Any, nn.Module]:
        return self.conv2(normalize_and_activate(self.norm1, self.conv1(x), relu)), self.norm2


class Bottleneck(_Residual):
    expansion = 4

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

    def _branch(self, x: Any, relu: nn.Module) -> tuple[Any, nn.Module]:
        narrow = normalize_and_activate(self.norm1, self.conv1(x), relu)
        return self.conv3(normalize_and_activate(self.norm2, self.conv2(narrow), relu)), self.norm3
