"""The workload of DCNv3 and DCNv4."""

from __future__ import annotations

import torch
from torch import Tensor

import fatops
from fatops.bench import peers
from fatops.bench.cases import Case
from fatops.bench.results import OURS, PLAIN
from fatops.bench.workload import Cost, Implementation, Workload, size_in_bytes
from fatops.reference import with_torch

_TAPS = 9
_CHANNELS = 16
# 16-bit offsets often put a sample on a pixel border, where the reference's rounding may take the other slope.
_OFFSET_TOLERANCE = 0.1


class Dcn(Workload):
    """A 3 x 3 window on groups of 16 channels. Offsets have a deviation of one pixel, before `offset_scale`."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        given = case.parameters
        self.groups, self.scale, self.packed = given["channels"] // _CHANNELS, given["offset_scale"], given["packed"]
        samples = self.groups * _TAPS
        widths = [given["channels"], *([(3 * samples + 7) // 8 * 8] if self.packed else [2 * samples, samples])]
        self.operands = [
            self.normal([given["batch"], given["side"], given["side"], width], self.dtype) for width in widths
        ]
        self.differentiable = range(len(widths))

    def implementations(self) -> list[Implementation]:
        found = [Implementation(OURS, self._ours, "graph"), Implementation(PLAIN, self._plain, "queued")]
        if self.packed and self.device.type == "cuda":
            found += peers.dcnv4((3, 3, 1, 1, 1, 1, 1, 1, self.groups, _CHANNELS, self.scale))
        return found

    def reference(self, *operands: Tensor) -> Tensor:
        image, *samples = operands
        if self.packed:
            packed = samples[0][..., : 3 * self.groups * _TAPS].reshape(*image.shape[:3], self.groups, 3 * _TAPS)
            samples = [packed[..., : 2 * _TAPS], packed[..., 2 * _TAPS :]]
        return with_torch.dcnv3(image, samples[0], samples[1], self.groups, self.scale)

    def cost(self, pass_name: str) -> Cost:
        operands, result = size_in_bytes(*self.operands), size_in_bytes(self.operands[0])
        passes = 1 if pass_name == "forward" else 2
        return Cost(passes * operands + result, passes * 8 * _TAPS * self.operands[0].numel())

    def tolerances(self, pass_name: str, implementation: str) -> list[float]:
        tolerances = super().tolerances(pass_name, implementation)
        if pass_name == "backward":
            tolerances[1] = _OFFSET_TOLERANCE
        return tolerances

    def _ours(self, image: Tensor, *samples: Tensor) -> Tensor:
        if self.packed:
            return fatops.dcnv4(image, samples[0], groups=self.groups, offset_scale=self.scale)
        return fatops.dcnv3(image, samples[0], samples[1], groups=self.groups, offset_scale=self.scale)

    def _plain(self, *operands: Tensor) -> Tensor:
        return self.reference(*(operand.float() for operand in operands)).to(self.dtype)
