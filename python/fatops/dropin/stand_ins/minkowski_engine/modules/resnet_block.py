"""The two blocks of ResNet. The order of the children fixes both the checkpoints' keys and the seeded weights."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import nn

from fatops._for_dropins import fused_block

from .. import MinkowskiNonlinearity
from ..MinkowskiConvolution import MinkowskiConvolution
from ..MinkowskiNormalization import MinkowskiBatchNorm

ReLU = vars(MinkowskiNonlinearity)["MinkowskiReLU"]
_CONVOLUTION_FORWARD = MinkowskiConvolution.forward


class _Residual(nn.Module):
    relu: nn.Module
    downsample: Any
    _branch: ClassVar[tuple[str, ...]]
    """The names of its convolutions and norms in turn."""

    def forward(self, x: Any) -> Any:
        children = self._modules
        branch = list(map(children.get, self._branch))
        y = fused_block(x, branch, self.downsample, children.get("relu"), _CONVOLUTION_FORWARD)
        return self._join(self._run_branch(x), x) if y is None else y

    def _run_branch(self, x: Any) -> Any:
        for index, name in enumerate(self._branch):
            if index > 0 and index % 2 == 0:
                x = self.relu(x)
            x = getattr(self, name)(x)
        return x

    def _join(self, branch: Any, x: Any) -> Any:
        branch += x if self.downsample is None else self.downsample(x)
        return self.relu(branch)


class BasicBlock(_Residual):
    expansion = 1
    _branch = ("conv1", "norm1", "conv2", "norm2")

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
    _branch = ("conv1", "norm1", "conv2", "norm2", "conv3", "norm3")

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
