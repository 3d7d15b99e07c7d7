"""MinkUNet34C, on the layers of MinkowskiEngine or of its drop-in: Choy, Gwak and Savarese, CVPR 2019."""

from __future__ import annotations

import importlib
from typing import Any

from torch import Tensor, nn

_STEM_WIDTH, _CLASSES = 32, 20
# The width and the number of residual blocks at each level.
_ENCODER = [(32, 2), (64, 3), (128, 4), (256, 6)]
_DECODER = [(256, 2), (128, 2), (96, 2), (96, 2)]


def _block_class(engine: Any, own: bool) -> Any:
    basic: Any = importlib.import_module(f"{engine.__name__}.modules.resnet_block").BasicBlock

    class OwnBlock(basic):
        """A residual block as projects write it themselves, with a call for each layer."""

        def forward(self, x: Any) -> Any:
            y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
            y += x if self.downsample is None else self.downsample(x)
            return self.relu(y)

    return OwnBlock if own else basic


class MinkUNet34C(nn.Module):
    def __init__(self, engine: Any, inputs: int, own_blocks: bool) -> None:
        super().__init__()
        self.make, self.cat = engine.SparseTensor, engine.cat
        convolution, block = engine.MinkowskiConvolution, _block_class(engine, own_blocks)

        def normalised(layer: Any, inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
            return [layer(inputs, outputs, size, stride, dimension=3), engine.MinkowskiBatchNorm(outputs)]

        def activated(*arguments: Any) -> nn.Module:
            return nn.Sequential(*normalised(*arguments), engine.MinkowskiReLU(inplace=True))

        def blocks(inputs: int, width: int, count: int) -> nn.Module:
            shortcut = nn.Sequential(*normalised(convolution, inputs, width, 1, 1)) if inputs != width else None
            first = block(inputs, width, downsample=shortcut, dimension=3)
            return nn.Sequential(first, *(block(width, width, dimension=3) for _ in range(count - 1)))

        self.stem = activated(convolution, inputs, _STEM_WIDTH, 5, 1)
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        width, skipped = _STEM_WIDTH, []
        for level_width, count in _ENCODER:
            self.down.append(
                nn.Sequential(activated(convolution, width, width, 2, 2), blocks(width, level_width, count))
            )
            skipped.append(width)
            width = level_width
        for level_width, count in _DECODER:
            self.up.append(activated(engine.MinkowskiConvolutionTranspose, width, level_width, 2, 2))
            self.merge.append(blocks(level_width + skipped.pop(), level_width, count))
            width = level_width
        self.head = convolution(width, _CLASSES, 1, bias=True, dimension=3)

    def forward(self, features: Tensor, coordinates: Tensor) -> Tensor:
        x, skipped = self.stem(self.make(features, coordinates)), []
        for down in self.down:
            skipped.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge):
            x = merge(self.cat(up(x), skipped.pop()))
        return self.head(x).F
