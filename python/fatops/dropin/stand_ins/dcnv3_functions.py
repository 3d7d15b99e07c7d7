"""The two functions of InternImage's extension, which detrex has too. `im2col_step` is ignored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops import dcnv3
from fatops._for_dropins import DCNV3_BACKWARD, expect_floats
from fatops.dropin._dcn import expect_count, window_of


@torch.no_grad()
def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *others: Any) -> Tensor:
    expect_count("dcnv3_forward", others, "im2col_step[, remove_center]", 12, 13)
    return dcnv3(input, offset, mask, *window_of(input, others[:11], *others[12:]))


@torch.no_grad()
def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *others: Any) -> list[Tensor]:
    expect_count("dcnv3_backward", others, "grad_output, im2col_step[, remove_center]", 13, 14)
    window = window_of(input, others[:11], *others[13:])
    expect_floats("grad_output", others[11])
    return list(DCNV3_BACKWARD(others[11], input, offset, mask, *window))
