"""The DCNv4 layer, with the original's arguments and parameters."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from fatops._for_dropins import as_int, as_ints, expect_floats
from fatops.dropin.stand_ins.dcnv4_operators import convolve, packed_columns


class DCNv4(nn.Module):
    """Maps [N, H * W, C] to the same shape. Its offsets and weights start at 0."""

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **ignored: Any,
    ) -> None:
        super().__init__()
        self.channels, self.group = as_int("channels", channels, 1), as_int("group", group, 1)
        if channels % group:
            raise ValueError(f"channels must be divisible by group, got {channels} and {group}")
        self.group_channels = channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = kernel_size, stride, pad, dilation
        self.offset_scale, self.dw_kernel_size = offset_scale, dw_kernel_size
        self.center_feature_scale, self.without_pointwise = center_feature_scale, without_pointwise
        self.remove_center = int(remove_center)

        if dw_kernel_size is not None:
            self.offset_mask_dw = nn.Conv2d(
                channels, channels, dw_kernel_size, 1, (dw_kernel_size - 1) // 2, 1, channels
            )
        taps = as_int("kernel_size", kernel_size, 1) ** 2 - self.remove_center
        self.offset_mask = nn.Linear(channels, packed_columns(group, taps))
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, bias=output_bias)
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.offset_mask.parameters():
            nn.init.zeros_(parameter)
        for projection in () if self.without_pointwise else (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            if projection.bias is not None:
                nn.init.zeros_(projection.bias)

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """`shape` is (H, W), and may be left out for a square."""
        expect_floats("input", input, 3, "[N, H * W, C]")
        height, width = as_ints("shape", round(input.shape[1] ** 0.5) if shape is None else shape, 2, 0)
        if input.shape[1:] != (height * width, self.channels):
            raise ValueError(f"input must have shape [N, {height} * {width}, {self.channels}], got {list(input.shape)}")
        image = input.view(input.shape[0], height, width, input.shape[2])
        value = image if self.without_pointwise else self.value_proj(image)
        if self.dw_kernel_size is not None:
            image = self.offset_mask_dw(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        window = [size for size in (self.kernel_size, self.stride, self.pad, self.dilation) for _ in "hw"]
        settings = (*window, self.group, self.group_channels, self.offset_scale)
        output = convolve(value, self.offset_mask(image), settings, self.remove_center)
        if self.center_feature_scale:
            logits = nn.functional.linear(
                output, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
            )
            share = logits.sigmoid().repeat_interleave(self.group_channels, 3)
            output = output * (1 - share) + value * share
        output = output.flatten(1, 2)
        return output if self.without_pointwise else self.output_proj(output)
