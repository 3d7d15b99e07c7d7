"""The workloads of the box and point operators, on a made-up street that is the same on every device."""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import torch
from torch import Tensor

import fatops
from fatops.bench.cases import Case
from fatops.bench.results import OURS, PLAIN
from fatops.bench.workload import Cost, Implementation, Workload, size_in_bytes
from fatops.reference import geometry_with_torch

_REACH = 75.0  # Metres.
_CAR = (3.9, 1.6, 1.5)
_OBJECTS = 40


def make_proposals(count: int, random: torch.Generator) -> Tensor:
    """Cars, of which 7 in 10 crowd round the first 40, as a detector's proposals do."""
    uniform, normal = torch.rand(count, 4, generator=random), torch.randn(count, 7, generator=random)
    sizes = torch.tensor(_CAR) * (1 + 0.1 * normal[:, 3:6])
    boxes = torch.cat([(uniform[:, :2] - 0.5) * _REACH, 0.1 * normal[:, 2:3], sizes, uniform[:, 2:3] * 2 * math.pi], 1)
    near = boxes[torch.arange(count) % _OBJECTS] + normal * torch.tensor([0.4, 0.4, 0, 0.1, 0.1, 0.1, 0.1])
    return torch.where(uniform[:, 3:] < 0.7, near, boxes)


def make_sweeps(batch: int, count: int, random: torch.Generator) -> Tensor:
    """Points near the ground in no order, which thin out with the range as a LiDAR's do."""
    share, turn, height = torch.rand(3, batch, count, generator=random)
    ranges, angles = 2 + share**2 * _REACH, turn * 2 * math.pi
    return torch.stack([ranges * angles.cos(), ranges * angles.sin(), 3 * height**4], -1)


class _Geometric(Workload):
    """The case's "function" names the operator. These calls are bound by latency, so their inputs are left warm."""

    rotates_inputs = False

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        operands, options = self.draw(case.parameters, torch.Generator().manual_seed(0))
        self.operands = [operand.to(device) for operand in operands]
        name = case.parameters["function"]
        self._ours = functools.partial(getattr(fatops, name), **options, **({"padded": True} if name == "nms" else {}))
        self._plain = functools.partial(getattr(geometry_with_torch, name), **options)

    def draw(self, given: dict[str, Any], random: torch.Generator) -> tuple[Sequence[Tensor], dict[str, Any]]:
        raise NotImplementedError

    def implementations(self) -> list[Implementation]:
        return [Implementation(OURS, self._ours, "graph"), Implementation(PLAIN, self._plain, "kernels")]

    def reference(self, *operands: Tensor) -> Tensor:
        return self._plain(*operands)

    def comparable(self, result: Tensor) -> Tensor:
        return result.double()

    def cost(self, pass_name: str) -> Cost:
        return Cost(size_in_bytes(*self.operands, self._ours(*self.operands)), 0)


class Boxes(_Geometric):
    def draw(self, given: dict[str, Any], random: torch.Generator) -> tuple[Sequence[Tensor], dict[str, Any]]:
        boxes = make_proposals(given["boxes"], random)
        if given["function"] == "nms":
            return [boxes, torch.rand(len(boxes), generator=random)], {"threshold": given["threshold"]}
        if given["function"] == "box_overlap":
            return [boxes, boxes[: given["others"]] + 0.1], {}
        return [make_sweeps(1, given["points"], random), boxes[None]], {}


class Points(_Geometric):
    def draw(self, given: dict[str, Any], random: torch.Generator) -> tuple[Sequence[Tensor], dict[str, Any]]:
        points = make_sweeps(given["batch"], given["points"], random)
        if given["function"] == "furthest_point_sample":
            return [points], {"picks": given["picks"]}
        centres = make_sweeps(given["batch"], given["centres"], random)
        return [points, centres], {name: given[name] for name in ("radius", "neighbors")}
