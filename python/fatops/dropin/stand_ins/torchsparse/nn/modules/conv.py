"""The convolution."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fatops._for_dropins import as_int

from ..._version_2 import refusal, refuse_keywords
from ...tensor import SparseTensor
from ..functional.conv import as_triple, conv3d
from ..utils import volume_of


class Conv3d(nn.Module):
    """`kernel` is [K, C_in, C_out], or [C_in, C_out] if K is 1, and `bias` is [C_out] or None."""

    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        refuse_keywords(others)
        if isinstance(dilation, int) and dilation == 0:
            raise ValueError(refusal("dilation must be at least 1, got 0. A padding as the fifth argument"))
        self.in_channels = as_int("in_channels", in_channels, 1)
        self.out_channels = as_int("out_channels", out_channels, 1)
        self.kernel_size, self.stride = as_triple("kernel_size", kernel_size), as_triple("stride", stride)
        self.dilation, self.transposed = dilation, transposed
        self.kernel_volume = volume_of(self.kernel_size)
        shape = (self.kernel_volume, self.in_channels, self.out_channels)
        self.kernel = nn.Parameter(torch.empty(shape if self.kernel_volume > 1 else shape[1:]))
        self.register_parameter("bias", nn.Parameter(torch.empty(self.out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self.kernel_volume * (self.out_channels if self.transposed else self.in_channels)) ** -0.5
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        flags = ", bias=True" * (self.bias is not None) + ", transposed=True" * bool(self.transposed)
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}{flags}"

    def forward(self, input: SparseTensor) -> SparseTensor:
        return conv3d(input, self.kernel, self.kernel_size, self.bias, self.stride, self.dilation, self.transposed)
