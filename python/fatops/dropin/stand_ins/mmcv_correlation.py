"""The correlation of `mmcv._ext`: [N, patchH, patchW, Ho, Wo], summed over the channels and a `conv2d` window."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

import fatops
from fatops._for_dropins import as_int, expect_floats, widened
from fatops.dropin._buffers import expect_beside, expect_shape, fill
from fatops.dropin._sampling import gradients_of


class _Axis:
    """The window and the displacements along the height or the width, whose letter ends each argument's name."""

    def __init__(self, letter: str, size: int, settings: dict[str, int]) -> None:
        self.window, self.patch, self.dilation, self.step, self.stride = (
            as_int(name + letter, settings[name + letter], 1)
            for name in ("k", "patch", "dilation", "dilation_patch", "d")
        )
        self.padding = as_int("pad" + letter, settings["pad" + letter], 0)
        self.reach = self.patch // 2 * self.step
        self.span = self.dilation * (self.window - 1) + 1
        if size + 2 * self.padding < self.span:
            raise ValueError(f"input1's padded {letter} must be at least {self.span}, got {size + 2 * self.padding}")


_NAMES = [name + letter for name in ("k", "patch", "pad", "dilation", "dilation_patch", "d") for letter in "HW"]


def correlation_forward(input1: Tensor, input2: Tensor, output: Tensor, *sizes: int, **named: int) -> None:
    """The sizes are `kH, kW, patchH, patchW, padH, padW, dilationH, dilationW, dilation_patchH, ..W, dH, dW`."""
    axes = _axes(input1, input2, sizes, named)
    fill("output", output, _correlate(input1.detach(), input2.detach(), *axes))


def correlation_backward(
    grad_output: Tensor,
    input1: Tensor,
    input2: Tensor,
    grad_input1: Tensor,
    grad_input2: Tensor,
    *sizes: int,
    **named: int,
) -> None:
    axes = _axes(input1, input2, sizes, named)
    first, second = gradients_of(lambda a, b: _correlate(a, b, *axes), (input1, input2), grad_output)
    fill("grad_input1", grad_input1, first)
    fill("grad_input2", grad_input2, second)


def _axes(input1: Tensor, input2: Tensor, sizes: tuple[int, ...], named: dict[str, int]) -> tuple[_Axis, _Axis]:
    expect_floats("input1", input1, 4, "[N, C, H, W]")
    expect_floats("input2", input2)
    expect_shape("input2", input2, input1.shape)
    expect_beside("input2", input2, "input1", input1)
    if len(sizes) > len(_NAMES) or set(named) != set(_NAMES[len(sizes) :]):
        raise TypeError(f"correlation takes the sizes {_NAMES}, got {len(sizes)} by position and {list(named)}")
    settings = {**dict(zip(_NAMES, sizes)), **named}
    return _Axis("H", input1.shape[2], settings), _Axis("W", input1.shape[3], settings)


def _correlate(a: Tensor, b: Tensor, rows: _Axis, columns: _Axis) -> Tensor:
    a, b = widened(a), widened(b)
    if vars(rows) == vars(columns) and rows.span == rows.window and rows.window % 2 and rows.patch % 2:
        geometry = {"kernel_size": rows.window, "stride1": rows.stride, "stride2": rows.step}
        means = fatops.correlation(a, b, rows.reach, padding=rows.padding + rows.reach, **geometry)
        return _by_displacement(means * (a.shape[1] * rows.window**2), rows, columns)

    height, width = a.shape[2:]
    b = pad(b, [columns.reach, columns.reach, rows.reach, rows.reach])
    products = [
        (a * b.narrow(2, i * rows.step, height).narrow(3, j * columns.step, width)).sum(1)
        for i in range(rows.patch)
        for j in range(columns.patch)
    ]
    sums = pad(torch.stack(products, 1), [columns.padding, columns.padding, rows.padding, rows.padding])
    for dim, axis in ((2, rows), (3, columns)):
        sums = sums.unfold(dim, axis.span, axis.stride)[..., :: axis.dilation].sum(-1)
    return _by_displacement(sums, rows, columns)


def _by_displacement(volume: Tensor, rows: _Axis, columns: _Axis) -> Tensor:
    return volume.reshape(volume.shape[0], rows.patch, columns.patch, *volume.shape[2:])
