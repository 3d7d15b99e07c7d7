"""fatops in place of CenterNet's `DCNv2.dcn_v2_func`, whose Functions are of a kind that PyTorch no longer runs."""

from __future__ import annotations

from torch import Tensor

import fatops
from fatops.dropin.stand_ins.dcnv2_extension import dcn_v2_psroi_pooling_forward

__all__ = ["DCNv2Function", "DCNv2PoolingFunction"]

DCNv2PoolingFunction = dcn_v2_psroi_pooling_forward


class DCNv2Function:
    """The number of offset groups follows from the shapes."""

    def __init__(self, stride: int, padding: int, dilation: int = 1, deformable_groups: int = 1) -> None:
        self.stride, self.padding, self.dilation, self.deformable_groups = stride, padding, dilation, deformable_groups

    def __call__(self, input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return fatops.deform_conv2d(input, offset, weight, bias, self.stride, self.padding, self.dilation, mask)
