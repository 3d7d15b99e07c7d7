"""Compiles four small models that use fatops, and saves each with inputs and the result that Python gives for them."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import torch._inductor
from torch import Tensor, nn

import fatops
import fatops.nn


class AttentionBlock(nn.Module):
    """The self-attention half of a Deformable-DETR encoder layer."""

    def __init__(self, channels: int, levels: list[tuple[int, int]]) -> None:
        super().__init__()
        self.levels = levels
        self.attention = fatops.nn.MSDeformAttn(channels, n_levels=len(levels), n_heads=4)
        nn.init.normal_(self.attention.sampling_offsets.weight, std=0.1)
        nn.init.normal_(self.attention.attention_weights.weight, std=0.1)
        self.norm = nn.LayerNorm(channels)

    def forward(self, pixels: Tensor, reference_points: Tensor) -> Tensor:
        return self.norm(pixels + self.attention(pixels, reference_points, pixels, self.levels, None))


class StyleBlock(nn.Module):
    """A StyleGAN2 layer that doubles the resolution, then StyleGAN3's alias-free activation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, channels, 3, 3))
        self.bias = nn.Parameter(torch.randn(channels))
        self.register_buffer("blur", fatops.setup_filter([1, 3, 3, 1], torch.device("cpu")))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        demodulation = (style.square() @ self.weight.square().sum((2, 3)).t()).rsqrt()
        x = nn.functional.conv2d(fatops.upsample2d(x * style[:, :, None, None], self.blur), self.weight, padding=1)
        x = fatops.bias_act(x * demodulation[:, :, None, None], self.bias, act="lrelu")
        return fatops.filtered_lrelu(x, self.blur, self.blur, self.bias, up=2, down=2, padding=3, clamp=256)


class SparseBlock(nn.Module):
    """A 3 x 3 x 3 convolution over fixed voxels, whose map the export keeps as constants."""

    def __init__(self, channels: int, voxels: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(27, channels, channels))
        self.kernel_map = fatops.KernelMap(fatops.CoordinateMap(voxels), kernel_size=3)

    def forward(self, features: Tensor) -> Tensor:
        return fatops.sparse_conv(features, self.weight, self.kernel_map)


class WarpBlock(nn.Module):
    """DAIN's steps: a cost volume gives a flow, which is projected and then warps a frame."""

    def __init__(self) -> None:
        super().__init__()
        self.estimate = nn.Conv2d(9, 2 + 16, 1)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        flow, filters = self.estimate(fatops.correlation(first, second, max_displacement=1)).split([2, 16], dim=1)
        return fatops.filter_interpolation(first, fatops.flow_projection(flow, fill_holes=True), filters)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the models")
    parser.add_argument("--device", default="cpu", help="where they will run (default: %(default)s)")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    device = torch.device(arguments.device)

    voxels = (torch.rand(1, 8, 8, 8) < 0.3).nonzero().to(device)
    for name, model, shapes in (
        ("attention", AttentionBlock(32, [(12, 16), (6, 8)]), [(2, 240, 32), (2, 240, 2, 2)]),
        ("style", StyleBlock(8), [(2, 8, 16, 16), (2, 8)]),
        ("sparse", SparseBlock(16, voxels), [(len(voxels), 16)]),
        ("warp", WarpBlock(), [(1, 3, 12, 16), (1, 3, 12, 16)]),
    ):
        # The inputs to check with differ from those of the export, so a result frozen into it would show.
        examples, inputs = (tuple(torch.rand(shape, device=device) for shape in shapes) for _ in range(2))
        package = str(arguments.folder / f"{name}.pt2")
        torch.save([*inputs, model.to(device)(*inputs)], f"{package}.check")
        torch._inductor.aoti_compile_and_package(torch.export.export(model, examples), package_path=package)


if __name__ == "__main__":
    main()
