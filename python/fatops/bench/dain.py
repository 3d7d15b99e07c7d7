"""The workloads of flow projection, filter interpolation and correlation."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

import fatops
from fatops.bench.cases import Case
from fatops.bench.results import OURS, PLAIN
from fatops.bench.workload import Cost, Implementation, Workload, size_in_bytes
from fatops.reference import dain_with_torch


def make_flow(form: str, shape: list[int], device: torch.device) -> Tensor:
    """An fp32 flow for an array of `shape`. bench/dain.cpp makes the same ones.

    "smooth" moves by up to 12 pixels and stretches by up to 5%. "objects" adds squares of 150 pixels that move 20
    pixels against it. In "holes", all but one pixel in 10,000 leave the frame.
    """
    batch, _, height, width = shape
    x = torch.arange(width, device=device).expand(height, width)
    y = torch.arange(height, device=device)[:, None].expand(height, width)
    flow = torch.stack([12 * torch.sin(x / 240 + y / 330), 8 * torch.cos(x / 310 - y / 190)])
    if form == "objects":
        flow += ((x % 400 >= 30) & (x % 400 < 180) & (y % 300 >= 20) & (y % 300 < 170)) * x.new_tensor(
            [[[16]], [[-12]]]
        )
    if form == "holes":
        flow += ((y * width + x) % 10007 != 0) * 2 * width
    return flow.repeat(batch, 1, 1, 1)


class _OnFrames(Workload):
    rotates_outputs = True
    ours: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    plain_method = "queued"
    options: dict[str, Any]

    def implementations(self) -> list[Implementation]:
        return [
            Implementation(OURS, lambda *operands: self.ours(*operands, **self.options), "graph"),
            Implementation(PLAIN, self.reference, self.plain_method),
        ]

    def reference(self, *operands: Tensor) -> Tensor:
        return self.plain(*operands, **self.options)


class FlowProjection(_OnFrames):
    """With hole filling."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.ours, self.plain = fatops.flow_projection, dain_with_torch.flow_projection
        self.options = {"fill_holes": True}
        given = case.parameters
        flow = make_flow(given["form"], given["shape"], device).to(self.dtype)
        weight = (self.uniform(flow[:, :1].shape) + 0.1).to(self.dtype)
        self.operands = [flow, weight] if given["weighted"] else [flow]
        # A source that is alone on its targets has a weight gradient of 0, against which no error is small.
        self.differentiable = range(1 if given["form"] == "holes" else len(self.operands))

    def reference(self, *operands: Tensor) -> Tensor:
        return super().reference(*(operand.float() for operand in operands))

    def cost(self, pass_name: str) -> Cost:
        flow = self.operands[0]
        moved = size_in_bytes(*self.operands, flow)
        if pass_name == "backward":
            moved += size_in_bytes(*self.operands[: len(self.differentiable)])
        return Cost(moved, 8 * flow.numel())


class FilterInterpolation(_OnFrames):
    """With 4 x 4 filters and an fp32 flow. An "image_only" case asks for one gradient, as DAIN's training does."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.ours, self.plain, self.options = fatops.filter_interpolation, dain_with_torch.filter_interpolation, {}
        given = case.parameters
        batch, _, height, width = shape = given["shape"]
        filter = self.normal([batch, 16, height, width], self.dtype)
        self.operands = [self.normal(shape, self.dtype), make_flow(given["form"], shape, device), filter]
        self.differentiable = (0,) if given["image_only"] else (0, 1, 2)

    def cost(self, pass_name: str) -> Cost:
        image = self.operands[0]
        if pass_name == "forward" or len(self.differentiable) == 1:
            return Cost(size_in_bytes(*self.operands, image), 32 * image.numel())
        return Cost(2 * size_in_bytes(*self.operands) + size_in_bytes(image), 64 * image.numel())


class Correlation(_OnFrames):
    differentiable = (0, 1)
    plain_method = "graph"

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.ours, self.plain = fatops.correlation, dain_with_torch.correlation
        self.options = {name: case.parameters[name] for name in ("max_displacement", "stride2")}
        self.operands = [self.normal(case.parameters["shape"], self.dtype) for _ in "ab"]

    def cost(self, pass_name: str) -> Cost:
        a = self.operands[0]
        planes = (self.options["max_displacement"] // self.options["stride2"] * 2 + 1) ** 2
        times = 1 if pass_name == "forward" else 2
        volume_bytes = planes * size_in_bytes(a[:, 0])
        return Cost(times * size_in_bytes(*self.operands) + volume_bytes, times * 2 * planes * a.numel())
