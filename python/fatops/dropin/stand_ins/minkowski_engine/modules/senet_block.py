"""Residual blocks with squeeze and excitation."""

from __future__ import annotations

from typing import Any

from torch import nn

from .. import MinkowskiNonlinearity
from ..MinkowskiBroadcast import MinkowskiBroadcastMultiplication
from ..MinkowskiOps import MinkowskiLinear
from ..MinkowskiPooling import MinkowskiGlobalPooling
from .resnet_block import BasicBlock, Bottleneck, ReLU


class SELayer(nn.Module):
    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        self.fc = nn.Sequential(
            MinkowskiLinear(channel, channel // reduction),
            ReLU(inplace=True),
            MinkowskiLinear(channel // reduction, channel),
            vars(MinkowskiNonlinearity)["MinkowskiSigmoid"](),
        )
        self.pooling = MinkowskiGlobalPooling()
        self.broadcast_mul = MinkowskiBroadcastMultiplication()

    def forward(self, x: Any) -> Any:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class _Excited:
    expansion: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        reduction: int = 16,
        D: int = -1,
    ) -> None:
        block: Any = super()
        block.__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes * self.expansion, reduction, D)

    def forward(self: Any, x: Any) -> Any:
        return self._join(self.se(self._run_branch(x)), x)


class SEBasicBlock(_Excited, BasicBlock):
    pass


class SEBottleneck(_Excited, Bottleneck):
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        D: int = 3,
        reduction: int = 16,
    ) -> None:
        """The original has the last two arguments in the other order than in `SEBasicBlock`."""
        super().__init__(inplanes, planes, stride, dilation, downsample, reduction, D)
