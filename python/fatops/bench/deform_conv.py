"""The workload of deformable convolution: a modulated 3 x 3 layer, whose offsets have a deviation of 2 pixels."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Callable

import torch
from torch import Tensor

import fatops
from fatops.bench.cases import Case
from fatops.bench.results import ORIGINAL, OURS, PLAIN
from fatops.bench.workload import Cost, Implementation, Workload, size_in_bytes
from fatops.reference import deform_conv_with_torch

_TAPS = 9


def _layer(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*operands[:4], padding=1, mask=operands[4])


class DeformConv(Workload):
    differentiable = (0, 1, 2, 3, 4)

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.arithmetic = case.dtype
        shape, outputs = case.parameters["shape"], case.parameters["outputs"]
        batch, channels, *size = shape
        samples = _TAPS * case.parameters["offset_groups"]
        operands = [
            self.normal(shape),
            2 * self.normal([batch, 2 * samples, *size]),
            self.normal([outputs, channels, 3, 3]) / (_TAPS * channels) ** 0.5,
            self.normal([outputs]),
            self.uniform([batch, samples, *size]),
        ]
        self.operands = [operand.to(self.dtype) for operand in operands]

    def implementations(self) -> list[Implementation]:
        found = [
            Implementation(OURS, functools.partial(_layer, fatops.deform_conv2d), "graph"),
            Implementation(PLAIN, self.reference, "queued"),
        ]
        if importlib.util.find_spec("torchvision") is not None:
            original = functools.partial(_layer, importlib.import_module("torchvision.ops").deform_conv2d)
            found.append(Implementation(ORIGINAL, original, "queued", needs_default_stream=True))
        return found

    def reference(self, *operands: Tensor) -> Tensor:
        return _layer(deform_conv_with_torch.deform_conv2d, *operands)

    def cost(self, pass_name: str) -> Cost:
        input, _, weight, bias, _ = self.operands
        outputs = input[:, 0].numel() * len(bias)
        times = 1 if pass_name == "forward" else 2
        moved = times * size_in_bytes(*self.operands) + outputs * input.element_size()
        return Cost(moved, times * 2 * outputs * weight[0].numel())
