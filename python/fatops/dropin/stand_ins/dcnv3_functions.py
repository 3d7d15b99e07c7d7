"""The two functions of InternImage's extension, which detrex has too. `im2col_step` is ignored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops.dropin._dcn import Window, expect_count


@torch.no_grad()
def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *others: Any) -> Tensor:
    expect_count("dcnv3_forward", others, "im2col_step[, remove_center]", 12, 13)
    return _window(input, offset, mask, others[:11], *others[12:]).output(offset, mask)


@torch.no_grad()
def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *others: Any) -> list[Tensor]:
    expect_count("dcnv3_backward", others, "grad_output, im2col_step[, remove_center]", 13, 14)
    return _window(input, offset, mask, others[:11], *others[13:]).gradients(offset, mask, others[11])


def _window(input: Tensor, offset: Tensor, mask: Tensor, settings: tuple[Any, ...], remove_center: Any = 0) -> Window:
    window = Window(input, settings, remove_center)
    window.expect_per_pixel("offset", offset, window.groups * window.taps * 2)
    window.expect_per_pixel("mask", mask, window.groups * window.taps)
    return window
