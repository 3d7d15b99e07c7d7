"""The workloads of sparse convolution and of building its maps."""

from __future__ import annotations

import math
from typing import Any, List, Tuple

import torch
from torch import Tensor

import fatops
from fatops.bench import peers
from fatops.bench.cases import Case
from fatops.bench.results import OURS, PLAIN
from fatops.bench.workload import Cost, Implementation, Workload, size_in_bytes
from fatops.reference import with_torch

Pairs = List[Tuple[Tensor, Tensor]]


class _PlainConvolution(torch.autograd.Function):
    """The reference implementation as one would write it for speed.

    The `centre` of a submanifold kernel pairs each row with itself and needs no gather. The backward pass is written
    out, because autograd would fill and add a whole gradient for every offset.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, pairs: Pairs, rows: int, centre: int | None) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.centre, ctx.pairs = centre, [(offset, *pair) for offset, pair in enumerate(pairs) if offset != centre]
        output = features.new_zeros(rows, weight.shape[2]) if centre is None else features @ weight[centre]
        for offset, inputs, outputs in ctx.pairs:
            output.index_add_(0, outputs, features.index_select(0, inputs) @ weight[offset])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        of_weight = torch.empty_like(weight)
        if ctx.centre is None:
            of_features = torch.zeros_like(features)
        else:
            of_features = grad @ weight[ctx.centre].T
            torch.mm(features.T, grad, out=of_weight[ctx.centre])
        for offset, inputs, outputs in ctx.pairs:
            rows = grad.index_select(0, outputs)
            of_features.index_add_(0, inputs, rows @ weight[offset].T)
            torch.mm(features.index_select(0, inputs).T, rows, out=of_weight[offset])
        return of_features, of_weight, None, None, None


class _OnCloud(Workload):
    rotates_inputs = False
    threaded_autograd = False

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        assert case.cloud is not None
        self.coordinates = torch.as_tensor(case.cloud.coordinates, device=device)
        self.kernel, self.stride = case.parameters["kernel"], case.parameters["stride"]
        self.displacements = torch.tensor(fatops.kernel_offsets(self.kernel, 3), device=device)

    def build_map(self, coordinates: Tensor, training: bool = True) -> fatops.KernelMap:
        fine = fatops.CoordinateMap(coordinates)
        return fatops.KernelMap(fine, fine.strided(self.stride), self.kernel, backward=training)

    def count(self, pairs: Pairs) -> None:
        self.sizes = {"voxels": len(self.coordinates), "pairs": sum(len(rows) for rows, _ in pairs)}


class SparseConv(_OnCloud):
    """One layer whose map is already built. The backward pass gives both gradients."""

    differentiable = (0, 1)

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        given = case.parameters
        self.arithmetic = case.dtype
        self.map = self.build_map(self.coordinates)
        self.pairs = with_torch.kernel_pairs(self.coordinates, self.map.output.coordinates, self.displacements)
        if given["transposed"]:
            self.map, self.pairs = self.map.transpose(), [(outputs, inputs) for inputs, outputs in self.pairs]
        self.count(self.pairs)
        weight = self.normal([self.map.volume, given["inputs"], given["outputs"]], self.dtype)
        self.operands = [
            self.normal([len(self.map.input), given["inputs"]], self.dtype),
            weight / math.sqrt(len(weight)),
        ]

    def implementations(self) -> list[Implementation]:
        found = [Implementation(OURS, lambda features, weight: fatops.sparse_conv(features, weight, self.map), "graph")]
        if self.case.dtype == "fp32":  # In 16 bits the reference rounds after every offset.
            found.append(Implementation(PLAIN, self._plain, "graph"))
            if self.stride == 1 and self.kernel > 1:
                found += peers.sparse_conv(self.coordinates, self.kernel)
        if self.case.dtype == "fp16" and self.case.parameters["peers"]:
            found += peers.half_sparse_conv(self.coordinates, self.operands[1], self.case.parameters["peers"])
        return found

    def _plain(self, features: Tensor, weight: Tensor) -> Tensor:
        centre = len(weight) // 2 if self.stride == 1 and self.kernel % 2 == 1 else None
        return _PlainConvolution.apply(features, weight, self.pairs, len(self.map.output), centre)

    def reference(self, *operands: Tensor) -> Tensor:
        return with_torch.sparse_conv(operands[0], operands[1], self.pairs, len(self.map.output))

    def cost(self, pass_name: str) -> Cost:
        features, weight = self.operands
        output_bytes = len(self.map.output) * weight.shape[2] * features.element_size()
        factor = 1 if pass_name == "forward" else 2
        moved = factor * size_in_bytes(features, weight) + output_bytes + 4 * self.sizes["pairs"]
        return Cost(moved, factor * 2 * self.sizes["pairs"] * weight.shape[1] * weight.shape[2])


class SparseConvMap(_OnCloud):
    """From coordinates to the kernel map of one layer."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.operands = [self.coordinates]
        self.count(self.reference(self.coordinates)[1])

    def implementations(self) -> list[Implementation]:
        training = self.case.parameters["training"]
        return [
            Implementation(OURS, lambda coordinates: self.build_map(coordinates, training), "kernels"),
            Implementation(PLAIN, self.reference, "kernels"),
        ]

    def reference(self, *operands: Tensor) -> tuple[Tensor, Pairs]:
        """The output's coordinates, and the pairs."""
        inputs = outputs = operands[0]
        if self.stride > 1:
            outputs = torch.cat([inputs[:, :1], inputs[:, 1:] - inputs[:, 1:] % self.stride], dim=1).unique(dim=0)
        return outputs, with_torch.kernel_pairs(inputs, outputs, self.displacements)

    def comparable(self, result: Any) -> Tensor:
        """[K, input rows]: a number for the coordinate that each input meets, so that the outputs' order is free."""
        if isinstance(result, fatops.KernelMap):
            offsets, rows = (result.neighbors.T >= 0).nonzero(as_tuple=True)
            outputs, inputs = result.output.coordinates, result.neighbors[rows, offsets].long()
        else:
            outputs, pairs = result
            inputs, rows = (torch.cat(side) for side in zip(*pairs))
            offsets = torch.cat([torch.full_like(pair[0], offset) for offset, pair in enumerate(pairs)])
        numbers = 1 + sum(outputs[:, axis].double() * 1021**axis for axis in range(4))
        table = torch.zeros(len(self.displacements), len(self.coordinates), dtype=torch.float64, device=self.device)
        return table.index_put_((offsets, inputs), torch.as_tensor(numbers)[rows])

    def cost(self, pass_name: str) -> Cost:
        return Cost(size_in_bytes(self.coordinates) + 8 * self.sizes["pairs"], 0)
