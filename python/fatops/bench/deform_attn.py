"""The workload of deformable attention."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

import fatops
from fatops.bench import peers
from fatops.bench.cases import Case
from fatops.bench.results import OURS, PLAIN
from fatops.bench.workload import Cost, Implementation, Workload, size_in_bytes
from fatops.reference import with_torch

_SIGMA_PIXELS = 2
# The gradient of a location jumps at pixel borders, and rounding puts a few samples on the other side of one.
_LOCATION_TOLERANCE = 3e-2


class DeformAttn(Workload):
    """Only the value is in the case's dtype: locations and weights stay fp32, as they do under autocast."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        given = case.parameters
        self.form, self.levels, self.points = given["form"], given["levels"], given["points"]
        areas = [height * width for height, width in self.levels]
        self.shapes = torch.tensor(self.levels, device=device)
        self.starts = torch.tensor([0, *itertools.accumulate(areas[:-1])], device=device)
        self.extents = self.shapes.flip(1)[:, None].float()
        self.ragged = self.points if self.form in ("ragged", "discrete") else None

        batch, queries, heads = given["batch"], given["queries"], given["heads"]
        samples = [batch, queries, heads] + ([sum(self.points)] if self.ragged else [len(areas), self.points[0]])
        value = self.normal([batch, sum(areas), heads, given["channels"]], self.dtype)
        logits = self.normal(samples)
        centres = self._pixel_centres().expand(batch, -1, -1) if given["local"] else self.uniform([batch, queries, 2])
        self.references = centres[:, :, None].expand(-1, -1, len(areas), -1).contiguous()
        if self.form == "fused":
            self.operands = [value, _SIGMA_PIXELS * self.normal([*samples, 2]), logits]
        elif given["local"]:
            self.operands = [value, self._locations(_SIGMA_PIXELS * self.normal([*samples, 2])), _softmax(logits)]
        else:
            self.operands = [value, self.uniform([*samples, 2]), _softmax(logits)]
        self.differentiable = (0, 2) if self.form == "discrete" else (0, 1, 2)

    def implementations(self) -> list[Implementation]:
        found = [Implementation(OURS, self._ours, "graph")]
        if self.case.parameters["deterministic"]:  # grid_sample has no deterministic backward.
            return found
        # The gradient of advanced indexing waits for the GPU in some versions, which a graph cannot hold.
        found.append(Implementation(PLAIN, self._plain, "queued" if self.form == "discrete" else "graph"))
        if self.form == "plain" and self.device.type == "cuda":
            for peer in peers.deform_attn(self.case.parameters["peers"] if self.dtype == torch.float32 else []):
                found.append(peer._replace(function=functools.partial(peer.function, self.shapes, self.starts)))
        return found

    def reference(self, *operands: Tensor) -> Tensor:
        value, locations, weights = operands
        if self.form == "fused":
            locations, weights = self._locations(locations), _softmax(weights)
        return with_torch.ms_deform_attn(value, self.levels, locations, weights, self.ragged, self.form == "discrete")

    def cost(self, pass_name: str) -> Cost:
        value, locations, weights = self.operands
        batch, _, heads, channels = value.shape
        queries, corners = locations.shape[1], 1 if self.form == "discrete" else 4
        # How many different pixels of each level so many random corners are expected to hit.
        pixels = sum(
            -height * width * math.expm1(-corners * queries * points / (height * width))
            for (height, width), points in zip(self.levels, self.points)
        )
        pixel_bytes = batch * heads * channels * value.element_size()
        moved = int((pixels + queries) * pixel_bytes) + size_in_bytes(locations, weights)
        flop = 2 * corners * weights.numel() * channels
        if pass_name == "forward":
            return Cost(moved, flop)
        return Cost(moved + size_in_bytes(*(self.operands[index] for index in self.differentiable)), 2 * flop)

    def tolerances(self, pass_name: str, implementation: str) -> list[float]:
        tolerances = super().tolerances(pass_name, implementation)
        if pass_name == "backward" and self.form != "discrete":
            tolerances[1] = max(tolerances[1], _LOCATION_TOLERANCE)
        return tolerances

    def _ours(self, value: Tensor, *samples: Tensor) -> Any:
        if self.form == "fused":
            return fatops.ms_deform_attn_fused(value, self.shapes, self.starts, self.references, *samples)
        return fatops.ms_deform_attn(
            value, self.shapes, self.starts, *samples, points_per_level=self.ragged, discrete=self.form == "discrete"
        )

    def _plain(self, *operands: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return self.reference(*operands)
        with torch.autocast(self.device.type, dtype=self.dtype):
            return self.reference(*operands)

    def _locations(self, offsets: Tensor) -> Tensor:
        return self.references[:, :, None, :, None] + offsets / self.extents

    def _pixel_centres(self) -> Tensor:
        """[S, 2]: where an encoder's queries are."""
        grids = []
        for level in self.levels:
            rows, columns = ((torch.arange(size, device=self.device) + 0.5) / size for size in level)
            grids.append(torch.cartesian_prod(rows, columns).flip(1))
        return torch.cat(grids)


def _softmax(logits: Tensor) -> Tensor:
    return logits.flatten(3).softmax(-1).view(logits.shape)
