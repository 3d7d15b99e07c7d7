"""Times CenterPoint's backbone and SpUNet through spconv's API, maps included, beside spconv if it is installed.

    python bench/networks/spconv_models.py LIDAR_FILE ROOM_FILE

Both inputs have 16 channels, because spconv compiles kernels at run time for a narrower stem. Inference has fp16
weights, because spconv raises when it evaluates SpUNet under autocast.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import importlib.util
import statistics
import time
from typing import Any, Callable

import torch
from torch import nn

from fatops import datasets, dropin, sparse

CHANNELS = 16
ROUNDS, CALLS = 11, 4
# CenterPoint's grid for nuScenes, and Pointcept's voxel for ScanNet.
LIDAR_VOXEL, LIDAR_RANGE = (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3)
ROOM_VOXEL = 0.02

Norm = functools.partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01)


def stage(spconv: Any, conv: nn.Module, *others: nn.Module) -> nn.Module:
    return spconv.SparseSequential(spconv.SparseSequential(conv, Norm(conv.out_channels), nn.ReLU()), *others)


def residual(spconv: Any, inputs: int, outputs: int, key: str, bias: bool) -> nn.Module:
    """As both projects write it, with the norms and activations called on the features."""

    class Block(spconv.SparseModule):
        def __init__(self) -> None:
            super().__init__()
            self.conv1 = spconv.SubMConv3d(inputs, outputs, 3, bias=bias, indice_key=key)
            self.conv2 = spconv.SubMConv3d(outputs, outputs, 3, bias=bias, indice_key=key)
            self.bn1, self.bn2, self.relu, self.shortcut = Norm(outputs), Norm(outputs), nn.ReLU(), None
            if inputs != outputs:
                self.shortcut = spconv.SparseSequential(
                    spconv.SubMConv3d(inputs, outputs, 1, bias=False), Norm(outputs)
                )

        def forward(self, x: Any) -> Any:
            y = self.conv1(x)
            y = self.conv2(y.replace_feature(self.relu(self.bn1(y.features))))
            identity = x if self.shortcut is None else self.shortcut(x)
            return y.replace_feature(self.relu(self.bn2(y.features) + identity.features))

    return Block()


class Backbone(nn.Module):
    """CenterPoint's, up to the dense bird's-eye view."""

    def __init__(self, spconv: Any, shape: list[int]) -> None:
        super().__init__()
        self.make = functools.partial(spconv.SparseConvTensor, spatial_shape=shape, batch_size=1)
        convs = [
            spconv.SubMConv3d(CHANNELS, 16, 3, bias=False, indice_key="res0"),
            spconv.SparseConv3d(16, 32, 3, 2, 1, bias=False),
            spconv.SparseConv3d(32, 64, 3, 2, 1, bias=False),
            spconv.SparseConv3d(64, 128, 3, 2, (0, 1, 1), bias=False),
        ]
        stages = []
        for level, conv in enumerate(convs):
            blocks = (residual(spconv, conv.out_channels, conv.out_channels, f"res{level}", True) for _ in range(2))
            stages.append(stage(spconv, conv, *blocks))
        last = stage(spconv, spconv.SparseConv3d(128, 128, (3, 1, 1), (2, 1, 1), bias=False))
        self.stages = spconv.SparseSequential(*stages, last)

    def forward(self, features: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return self.stages(self.make(features, indices)).dense().flatten(1, 2)


class SpUNet(nn.Module):
    """Pointcept's base model for ScanNet."""

    def __init__(self, spconv: Any, shape: list[int]) -> None:
        super().__init__()
        self.make = functools.partial(spconv.SparseConvTensor, spatial_shape=shape, batch_size=1)
        self.stem = stage(spconv, spconv.SubMConv3d(CHANNELS, 32, 5, bias=False, indice_key="stem"))
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        falling, rising = (32, 32, 64, 128, 256), (96, 96, 128, 256, 256)
        for level, depth in enumerate((2, 3, 4, 6)):
            (fine, coarse), (out, below), key = falling[level : level + 2], rising[level : level + 2], f"down{level}"
            blocks = (residual(spconv, coarse, coarse, f"subm{level + 1}", False) for _ in range(depth))
            self.down.append(
                stage(spconv, spconv.SparseConv3d(fine, coarse, 2, 2, bias=False, indice_key=key), *blocks)
            )
            self.up.append(stage(spconv, spconv.SparseInverseConv3d(below, out, 2, key, bias=False)))
            blocks = (residual(spconv, inputs, out, f"subm{level}", False) for inputs in (out + fine, out))
            self.merge.append(spconv.SparseSequential(*blocks))
        self.head = spconv.SubMConv3d(96, 20, 1)

    def forward(self, features: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(self.make(features, indices)), []
        for down in self.down:
            skips.append(x.features)
            x = down(x)
        for up, merge in zip(reversed(self.up), reversed(self.merge)):
            x = up(x)
            x = merge(x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return self.head(x).features


def lidar_cells(path: str) -> tuple[torch.Tensor, list[int]]:
    points = torch.as_tensor(datasets.read_points(path)).float()
    x, y, z = sparse.voxel_grid_size(LIDAR_VOXEL, LIDAR_RANGE)
    return sparse.hard_voxelize(points, LIDAR_VOXEL, LIDAR_RANGE, 1, 160000).cells, [z + 1, y, x]


def room_cells(path: str) -> tuple[torch.Tensor, list[int]]:
    cells = sparse.quantize(datasets.read_points(path), ROOM_VOXEL).coordinates
    cells = cells - cells.amin(0)
    return cells, (cells.amax(0) + 96).tolist()


def steps_of(model: nn.Module, features: torch.Tensor, indices: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    learner, dtype = copy.deepcopy(model).train(), torch.float16 if features.is_cuda else torch.float32
    converted, narrow = copy.deepcopy(model).to(dtype), features.to(dtype)
    optimizer = torch.optim.SGD(learner.parameters(), lr=0.01)

    def infer() -> torch.Tensor:
        with torch.no_grad():
            return converted(narrow, indices)

    def train() -> torch.Tensor:
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast(features.device.type, enabled=features.is_cuda):
            output = learner(features, indices)
        output.backward(output.detach())
        return output.detach()

    return {"inference with fp16 weights": infer, "training under autocast": train}


def compare(step: str, calls: dict[str, Callable[[], torch.Tensor]], device: torch.device) -> None:
    """The first call is the baseline."""
    baseline, *others = (call().float() for call in calls.values())
    difference = max((float((other - baseline).norm() / baseline.norm()) for other in others), default=0)
    turns, count = (ROUNDS, CALLS) if device.type == "cuda" else (1, 1)

    def milliseconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / count

    # The host's speed drifts, so the calls take turns.
    rounds = [[milliseconds(call) for call in calls.values()] for _ in range(turns)]
    medians = [statistics.median(times) for times in zip(*rounds)]
    print(f"  {step}, with results that differ by {difference:.1e} of their norm", flush=True)
    for name, median, times in zip(calls, medians, zip(*rounds)):
        print(f"    {name}: {median:.2f} ms ({min(times):.2f} to {max(times):.2f}), {medians[0] / median:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lidar", metavar="LIDAR_FILE")
    parser.add_argument("room", metavar="ROOM_FILE")
    given, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        clouds = {Backbone: lidar_cells(given.lidar), SpUNet: room_cells(given.room)}
    except ValueError as error:
        parser.error(str(error))
    has_original = device.type == "cuda" and importlib.util.find_spec("spconv") and not dropin.is_enabled()
    packages = {"spconv": importlib.import_module("spconv.pytorch")} if has_original else {}
    packages["fatops"] = importlib.import_module("fatops.dropin.stand_ins.spconv.pytorch")
    for kind, (cells, shape) in clouds.items():
        print(f"{kind.__name__}, {len(cells)} voxels on {device}")
        frame = torch.randn(len(cells), CHANNELS, device=device), sparse.batch_coordinates([cells]).to(device)
        models = {name: kind(package, shape).to(device).eval() for name, package in packages.items()}
        for model in models.values():
            model.load_state_dict(models["fatops"].state_dict())
        steps = {name: steps_of(model, *frame) for name, model in models.items()}
        for step in steps["fatops"]:
            calls = {name: own[step] for name, own in steps.items()}
            if kind is Backbone and "fp16 weights" in step:
                network = sparse.record(models["fatops"], *frame, torch.float16 if device.type == "cuda" else None)
                calls["fatops, recorded"] = functools.partial(network, *frame)
            compare(step, calls, device)


if __name__ == "__main__":
    main()
