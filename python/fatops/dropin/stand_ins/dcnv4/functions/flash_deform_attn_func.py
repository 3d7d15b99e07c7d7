"""DCNv4's deformable attention, called as the original autograd Function is."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fatops.dropin.stand_ins.dcnv4_operators import attend


class FlashDeformAttnFunction:
    @staticmethod
    def apply(value: Tensor, shapes: Any, starts: Any, loc_attn: Tensor, im2col_step: int, K: int = 8) -> Tensor:
        return attend(value, shapes, starts, loc_attn, K)
