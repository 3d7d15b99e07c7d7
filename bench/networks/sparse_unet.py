"""Times MinkUNet34C, maps included, through the MinkowskiEngine API.

    fatops run bench/networks/sparse_unet.py [--own-blocks] FILE[:VOXEL[:COPIES]] ...

Each copy of a cloud is turned about the z axis by its own angle, since equal copies are easier than a real batch.
PyTorch's settings are left at their defaults. Under plain `python` it times the original, if that is installed.
"""

from __future__ import annotations

import argparse
import math
from typing import Any

import MinkowskiEngine as ME
import numpy as np
import torch
from MinkowskiEngine.modules.resnet_block import BasicBlock
from torch import nn

from fatops import datasets
from fatops.bench import clouds, timing

STEM_WIDTH = 32
# The width and the number of residual blocks at each level.
ENCODER = [(32, 2), (64, 3), (128, 4), (256, 6)]
DECODER = [(256, 2), (128, 2), (96, 2), (96, 2)]


def activated(layer: Any, inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = layer(inputs, outputs, size, stride, dimension=3)
    return nn.Sequential(convolution, ME.MinkowskiBatchNorm(outputs), ME.MinkowskiReLU(inplace=True))


class OwnBlock(BasicBlock):
    """A residual block as projects write it themselves, with a call for each layer."""

    def forward(self, x: Any) -> Any:
        y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


def residual_blocks(block: Any, inputs: int, width: int, count: int) -> nn.Module:
    shortcut = None
    if inputs != width:
        shortcut = nn.Sequential(ME.MinkowskiConvolution(inputs, width, 1, dimension=3), ME.MinkowskiBatchNorm(width))
    first = block(inputs, width, downsample=shortcut, dimension=3)
    return nn.Sequential(first, *(block(width, width, dimension=3) for _ in range(count - 1)))


class UNet(nn.Module):
    """The network of Choy, Gwak and Savarese, "4D Spatio-Temporal ConvNets", CVPR 2019."""

    def __init__(self, inputs: int, classes: int, block: Any = BasicBlock) -> None:
        super().__init__()
        self.stem = activated(ME.MinkowskiConvolution, inputs, STEM_WIDTH, 5, 1)
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        width, skipped = STEM_WIDTH, []
        for level_width, count in ENCODER:
            halving = activated(ME.MinkowskiConvolution, width, width, 2, 2)
            self.down.append(nn.Sequential(halving, residual_blocks(block, width, level_width, count)))
            skipped.append(width)
            width = level_width
        for level_width, count in DECODER:
            self.up.append(activated(ME.MinkowskiConvolutionTranspose, width, level_width, 2, 2))
            self.merge.append(residual_blocks(block, level_width + skipped.pop(), level_width, count))
            width = level_width
        self.head = ME.MinkowskiConvolution(width, classes, 1, bias=True, dimension=3)

    def forward(self, features: torch.Tensor, coordinates: torch.Tensor) -> torch.Tensor:
        x, skipped = self.stem(ME.SparseTensor(features, coordinates)), []
        for down in self.down:
            skipped.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge):
            x = merge(ME.cat(up(x), skipped.pop()))
        return self.head(x).F


def turned_copies(option: str) -> tuple[str, np.ndarray]:
    """The name and the coordinates of the batch that "FILE[:VOXEL[:COPIES]]" asks for."""
    cloud = clouds.user_cloud(option)
    assert cloud.coordinates is not None
    path, *sizes = clouds.split_option(option)
    copies, voxel = cloud.coordinates[-1, 0] + 1, float(sizes[0]) if sizes else clouds.DEFAULT_VOXEL
    points, items = datasets.read_points(path), []
    for copy in range(copies):
        # A quarter turn would only rename the axes.
        angle = math.pi / 2 * copy / copies
        turn = np.array([[math.cos(angle), math.sin(angle), 0], [-math.sin(angle), math.cos(angle), 0], [0, 0, 1]])
        items.append(ME.utils.sparse_quantize(points @ turn.astype(points.dtype), quantization_size=voxel))
    return cloud.name, ME.utils.batched_coordinates(items).numpy()


def cost(network: UNet, coordinates: torch.Tensor, half: bool, training: bool) -> str:
    device = coordinates.device
    features = torch.randn(len(coordinates), 3, device=device)

    def run(calls: int) -> None:
        for _ in range(calls):
            with torch.autocast(device.type, enabled=half), torch.set_grad_enabled(training):
                output = network(features, coordinates)
            if training:
                torch.autograd.grad(output.float().square().mean(), weights)

    weights = list(network.train(training).parameters())
    run(1)
    milliseconds = f"{timing.steady_wall_time(run, device) / 1000:.1f} ms"
    if device.type != "cuda":
        return milliseconds
    torch.cuda.reset_peak_memory_stats()
    run(1)
    return f"{milliseconds}, {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clouds", nargs="+", metavar="FILE[:VOXEL[:COPIES]]")
    parser.add_argument("--own-blocks", action="store_true", help="call each layer of a residual block separately")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        given = [turned_copies(text) for text in options.clouds]
    except ValueError as error:
        parser.error(str(error))
    network = UNet(3, 20, OwnBlock if options.own_blocks else BasicBlock).to(device)
    print(f"{sum(weight.numel() for weight in network.parameters()) / 1e6:.1f} million weights on {device}")
    for name, cells in given:
        coordinates = torch.as_tensor(cells, device=device)
        for half in (False, True) if device.type == "cuda" else (False,):
            inference, step = (cost(network, coordinates, half, training) for training in (False, True))
            precision = "fp16 autocast" if half else "fp32"
            print(f"{name}, {len(coordinates)} voxels, {precision}: inference {inference}; with backward {step}")


if __name__ == "__main__":
    main()
