"""fatops in place of `DCNv4.ext`. `im2col_step`, `d_stride` and `block_thread` only tune the original's kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops._for_dropins import DCNV4_BACKWARD, expect_floats
from fatops.dropin._dcn import expect_count, window_of
from fatops.dropin._sampling import gradients_of
from fatops.dropin.stand_ins.dcnv4_operators import attend, convolve

__all__ = ["dcnv4_backward", "dcnv4_forward", "flash_deform_attn_backward", "flash_deform_attn_forward"]

_LAST = "remove_center, d_stride, block_thread, softmax"


@torch.no_grad()
def dcnv4_forward(input: Tensor, offset_mask: Tensor, *others: Any) -> Tensor:
    expect_count("dcnv4_forward", others, f"im2col_step, {_LAST}", 16)
    return convolve(input, offset_mask, others[:11], others[-4], others[-1])


def dcnv4_backward(input: Tensor, offset_mask: Tensor, *others: Any) -> list[Tensor]:
    expect_count("dcnv4_backward", others, f"im2col_step, grad_output, {_LAST}", 17)
    expect_floats("input", input)
    expect_floats("offset_mask", offset_mask)
    settings, grad_output, remove_center, softmax = others[:11], others[12], others[-4], others[-1]
    if softmax:
        return gradients_of(
            lambda x, packed: convolve(x, packed, settings, remove_center, True), (input, offset_mask), grad_output
        )
    expect_floats("grad_output", grad_output)
    with torch.no_grad():
        return list(DCNV4_BACKWARD(grad_output, input, offset_mask, *window_of(input, settings, remove_center)))


@torch.no_grad()
def flash_deform_attn_forward(
    value: Tensor, shapes: Any, starts: Any, loc_attn: Tensor, im2col_step: int, K: int, *tuning: int
) -> Tensor:
    return attend(value, shapes, starts, loc_attn, K)


def flash_deform_attn_backward(
    value: Tensor,
    shapes: Any,
    starts: Any,
    loc_attn: Tensor,
    grad_output: Tensor,
    im2col_step: int,
    K: int,
    *tuning: int,
) -> list[Tensor]:
    expect_floats("value", value)
    expect_floats("loc_attn", loc_attn)
    return gradients_of(lambda x, packed: attend(x, shapes, starts, packed, K), (value, loc_attn), grad_output)
