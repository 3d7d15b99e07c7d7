"""fatops in place of CenterNet's `DCNv2.dcn_v2`. The parameters are the original's, so its checkpoints load."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import fatops
from fatops._for_dropins import as_int, as_ints

__all__ = ["DCN", "DCNv2"]


class DCNv2(nn.Module):
    """A deformable convolution that is given its offsets and its mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels, 1)
        self.out_channels = as_int("out_channels", out_channels, 1)
        height, width = as_ints("kernel_size", kernel_size, 2, 1)
        self.kernel_size = (height, width)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.deformable_groups = as_int("deformable_groups", deformable_groups, 1)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight[0].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation)
        return fatops.deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask)


class DCN(DCNv2):
    """Predicts them with a convolution, which gives all the offsets and then the mask's logits."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        taps = self.deformable_groups * self.kernel_size[0] * self.kernel_size[1]
        geometry = (self.stride, self.padding, self.dilation)
        self.conv_offset_mask = nn.Conv2d(self.in_channels, 3 * taps, self.kernel_size, *geometry)
        self.init_offset()

    def init_offset(self) -> None:
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        taps = self.conv_offset_mask.out_channels // 3
        offset, logits = self.conv_offset_mask(input).split([2 * taps, taps], -3)
        return super().forward(input, offset, logits.sigmoid())
