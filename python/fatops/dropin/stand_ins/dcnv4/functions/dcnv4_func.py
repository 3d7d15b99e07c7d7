"""DCNv4, called as the original autograd Function is."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fatops.dropin._dcn import expect_count
from fatops.dropin.stand_ins.dcnv4_operators import convolve


class DCNv4Function:
    @staticmethod
    def apply(input: Tensor, offset_mask: Tensor, *others: Any) -> Tensor:
        expect_count("DCNv4Function", others, "im2col_step, remove_center", 13)
        return convolve(input, offset_mask, others[:11], others[12])
