"""CenterPoint's backbone and SpUNet, on the layers of spconv or of its drop-in."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

CHANNELS = 16  # For a narrower input, spconv compiles kernels at run time.

Norm = functools.partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01)


def stage(spconv: Any, conv: Any, *others: nn.Module) -> nn.Module:
    return spconv.SparseSequential(spconv.SparseSequential(conv, Norm(conv.out_channels), nn.ReLU()), *others)


def residual(spconv: Any, inputs: int, outputs: int, key: str, bias: bool) -> nn.Module:
    """As both projects write it, with the norms and activations called on the features."""

    class Block(spconv.SparseModule):
        def __init__(self) -> None:
            super().__init__()
            self.conv1 = spconv.SubMConv3d(inputs, outputs, 3, bias=bias, indice_key=key)
            self.conv2 = spconv.SubMConv3d(outputs, outputs, 3, bias=bias, indice_key=key)
            self.bn1, self.bn2, self.relu, self.shortcut = Norm(outputs), Norm(outputs), nn.ReLU(), None
            if inputs != outputs:
                self.shortcut = spconv.SparseSequential(
                    spconv.SubMConv3d(inputs, outputs, 1, bias=False), Norm(outputs)
                )

        def forward(self, x: Any) -> Any:
            y = self.conv1(x)
            y = self.conv2(y.replace_feature(self.relu(self.bn1(y.features))))
            identity = x if self.shortcut is None else self.shortcut(x)
            return y.replace_feature(self.relu(self.bn2(y.features) + identity.features))

    return Block()


class CenterPointBackbone(nn.Module):
    """Up to the dense bird's-eye view."""

    def __init__(self, spconv: Any, shape: list[int], batch: int) -> None:
        super().__init__()
        self.make = functools.partial(spconv.SparseConvTensor, spatial_shape=shape, batch_size=batch)
        convs = [
            spconv.SubMConv3d(CHANNELS, 16, 3, bias=False, indice_key="res0"),
            spconv.SparseConv3d(16, 32, 3, 2, 1, bias=False),
            spconv.SparseConv3d(32, 64, 3, 2, 1, bias=False),
            spconv.SparseConv3d(64, 128, 3, 2, (0, 1, 1), bias=False),
        ]
        stages = []
        for level, conv in enumerate(convs):
            blocks = (residual(spconv, conv.out_channels, conv.out_channels, f"res{level}", True) for _ in range(2))
            stages.append(stage(spconv, conv, *blocks))
        last = stage(spconv, spconv.SparseConv3d(128, 128, (3, 1, 1), (2, 1, 1), bias=False))
        self.stages = spconv.SparseSequential(*stages, last)

    def forward(self, features: Tensor, indices: Tensor) -> Tensor:
        return self.stages(self.make(features, indices)).dense().flatten(1, 2)


class SpUNet(nn.Module):
    """Pointcept's base model for ScanNet."""

    def __init__(self, spconv: Any, shape: list[int], batch: int) -> None:
        super().__init__()
        self.make = functools.partial(spconv.SparseConvTensor, spatial_shape=shape, batch_size=batch)
        self.stem = stage(spconv, spconv.SubMConv3d(CHANNELS, 32, 5, bias=False, indice_key="stem"))
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        falling, rising = (32, 32, 64, 128, 256), (96, 96, 128, 256, 256)
        for level, depth in enumerate((2, 3, 4, 6)):
            (fine, coarse), (out, below), key = falling[level : level + 2], rising[level : level + 2], f"down{level}"
            blocks = (residual(spconv, coarse, coarse, f"subm{level + 1}", False) for _ in range(depth))
            self.down.append(
                stage(spconv, spconv.SparseConv3d(fine, coarse, 2, 2, bias=False, indice_key=key), *blocks)
            )
            self.up.append(stage(spconv, spconv.SparseInverseConv3d(below, out, 2, key, bias=False)))
            blocks = (residual(spconv, inputs, out, f"subm{level}", False) for inputs in (out + fine, out))
            self.merge.append(spconv.SparseSequential(*blocks))
        self.head = spconv.SubMConv3d(96, 20, 1)

    def forward(self, features: Tensor, indices: Tensor) -> Tensor:
        x, skips = self.stem(self.make(features, indices)), []
        for down in self.down:
            skips.append(x.features)
            x = down(x)
        for up, merge in zip(reversed(self.up), reversed(self.merge)):
            x = up(x)
            x = merge(x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return self.head(x).features
