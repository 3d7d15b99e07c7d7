"""The workloads of bias_act, upfirdn2d, filtered_lrelu and modulated_conv2d."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fatops
from fatops.bench import peers
from fatops.bench.cases import SHARED, Case
from fatops.bench.results import OURS, PLAIN
from fatops.bench.workload import Cost, Implementation, Workload, size_in_bytes
from fatops.reference import with_torch

_REFERENCE_SAMPLES = 2**26


class _OnImages(Workload):
    rotates_outputs = True

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.x = self.normal(case.parameters["shape"], self.dtype)
        if case.parameters["channels_last"]:
            self.x = self.x.contiguous(memory_format=torch.channels_last)

    def plugins(self, operator: str, with_options: Callable[..., Any]) -> list[Implementation]:
        """They have no CPU kernels and no bf16."""
        usable = self.device.type == "cuda" and self.dtype != torch.bfloat16
        return peers.stylegan(operator, with_options) if usable else []


class BiasAct(_OnImages):
    """Leaky ReLU with a clamp. The backward pass includes the bias gradient."""

    differentiable = (0, 1)

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.operands = [self.x, self.normal([self.x.shape[1]], self.dtype)]
        self.options = {"act": "lrelu", "clamp": case.parameters["clamp"]}

    def implementations(self) -> list[Implementation]:
        found = [
            Implementation(OURS, self._with_options(fatops.bias_act), "graph"),
            Implementation(PLAIN, self.reference, "queued"),
        ]
        if "torch_compile" in self.case.parameters["peers"]:
            found += peers.compiled(self._with_options(with_torch.bias_act))
        return found + self.plugins("bias_act", self._with_options)

    def reference(self, *operands: Tensor) -> Tensor:
        return with_torch.bias_act(operands[0], operands[1], **self.options)

    def cost(self, pass_name: str) -> Cost:
        # The usual backward pass reads y as well as dy. One that saves less than y can beat this bound.
        return Cost((2 if pass_name == "forward" else 3) * size_in_bytes(self.x), 3 * self.x.numel())

    def _with_options(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, b: function(x, b, **self.options)


class Upfirdn2d(_OnImages):
    differentiable = (0,)

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        given = case.parameters
        self.operands = [self.x]
        self.filter = fatops.setup_filter(SHARED["filters"][given["filter"]], device)
        self.options = {
            "up": [given["up"]] * 2,
            "down": [given["down"]] * 2,
            "padding": given["padding"] * 2,
            "flip_filter": given["flip_filter"],
            "gain": given["gain"],
        }

    def implementations(self) -> list[Implementation]:
        found = [
            Implementation(OURS, self._with_options(fatops.upfirdn2d), "graph"),
            Implementation(PLAIN, self.reference, "queued"),
        ]
        return found + self.plugins("upfirdn2d", self._with_options)

    def reference(self, *operands: Tensor) -> Tensor:
        return with_torch.upfirdn2d(operands[0], self.filter, **self.options)

    def cost(self, pass_name: str) -> Cost:
        given = self.case.parameters
        batch, channels, *sides = self.x.shape
        taps, up = len(self.filter), given["up"]
        height, width = ((side * up + sum(given["padding"]) - taps) // given["down"] + 1 for side in sides)
        outputs = batch * channels * height * width
        # Every filter here has rank one, so a pass along the rows and one along the columns are enough.
        flop = 2 * (batch * channels * sides[0] * width + outputs) * taps // up
        return Cost(size_in_bytes(self.x) + outputs * self.x.element_size(), flop)

    def _with_options(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x: function(x, self.filter, **self.options)


class FilteredLrelu(_OnImages):
    """The forward pass records what the backward pass needs, and that includes the bias gradient."""

    differentiable = (0, 1)

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        given = case.parameters
        self.operands = [self.x, self.normal([self.x.shape[1]], self.dtype)]
        self.filters = [
            fatops.setup_filter(SHARED["filters"][given[key]], device) for key in ("up_filter", "down_filter")
        ]
        self.options = {
            "up": given["up"],
            "down": given["down"],
            "padding": given["padding"] * 2,
            "clamp": given["clamp"],
        }
        self.arithmetic = case.dtype

    def implementations(self) -> list[Implementation]:
        found = [Implementation(OURS, self._with_options(fatops.filtered_lrelu), "graph")]
        if self.case.parameters["plain"]:  # It takes up to a second per call on the other layers.
            found.append(Implementation(PLAIN, self._with_options(with_torch.filtered_lrelu), "queued"))
        return found + self.plugins("filtered_lrelu", self._with_options)

    def reference(self, *operands: Tensor) -> Tensor:
        """A few channels at a time, and again for the gradient: the upsampled image would not fit a GPU."""
        x, b = operands
        channels = max(_REFERENCE_SAMPLES // (x[:, 0].numel() * self.options["up"] ** 2), 1)
        plain = self._with_options(with_torch.filtered_lrelu)
        parts = zip(x.split(channels, 1), b.split(channels))
        return torch.cat([checkpoint(plain, *part, use_reentrant=False) for part in parts], 1)

    def tolerances(self, pass_name: str, implementation: str) -> list[float]:
        return _across_a_kink(super().tolerances(pass_name, implementation), pass_name)

    def cost(self, pass_name: str) -> Cost:
        batch, channels, side, _ = self.x.shape
        up, down, (up_filter, down_filter) = self.options["up"], self.options["down"], self.filters
        samples = side * up + sum(self.case.parameters["padding"]) - len(up_filter) + 1
        out = (samples - len(down_filter)) // down + 1
        downsampled = out * (samples + out) if down_filter.ndim == 1 else out * out
        flop = 2 * (samples * (side + samples) * len(up_filter) // up + downsampled * down_filter.numel())
        return Cost(
            size_in_bytes(self.x) + batch * channels * out * out * self.x.element_size(), batch * channels * flop
        )

    def _with_options(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, b: function(x, *self.filters, b, **self.options)


class ModulatedConv2d(_OnImages):
    """One of StyleGAN2's 3 x 3 layers, with its noise, bias and activation. The time includes PyTorch's convolution."""

    differentiable = (0, 1, 2)

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        (batch, inputs, side, _), outputs, up = self.x.shape, case.parameters["outputs"], case.parameters["up"]
        shapes = ([outputs, inputs, 3, 3], [batch, inputs], [batch, 1, side * up, side * up], [outputs])
        self.operands = [self.x, *map(self.normal, shapes)]
        self.options = {"up": up, "padding": 1, "flip_weight": up == 1, "act": "lrelu", "clamp": 256}
        self.options["resample_filter"] = fatops.setup_filter([1, 3, 3, 1], device)
        self.arithmetic = case.dtype

    def implementations(self) -> list[Implementation]:
        return [
            Implementation(OURS, functools.partial(fatops.modulated_conv2d, **self.options), "graph"),
            Implementation(PLAIN, self.reference, "queued"),
        ]

    def reference(self, *operands: Tensor) -> Tensor:
        return with_torch.modulated_conv2d(*operands, **self.options)

    def tolerances(self, pass_name: str, implementation: str) -> list[float]:
        return _across_a_kink(super().tolerances(pass_name, implementation), pass_name)

    def cost(self, pass_name: str) -> Cost:
        weight, pixels = self.operands[1], self.x[:, 0].numel()
        result_bytes = pixels * self.options["up"] ** 2 * len(weight) * self.x.element_size()
        passes = 1 if pass_name == "forward" else 2
        return Cost(passes * size_in_bytes(self.x, weight) + result_bytes, passes * 2 * pixels * weight.numel())


def _across_a_kink(limits: list[float], pass_name: str) -> list[float]:
    """Rounding moves a fraction of the samples across the kink, and the gradient's error is its square root."""
    return [math.sqrt(limit) for limit in limits] if pass_name == "backward" else limits
