"""Sparse networks on a point cloud. Every step builds its coordinate maps anew, as it would for a new scan."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable

import torch
from torch import Tensor, nn

from fatops import sparse
from fatops.bench import peers
from fatops.bench.cases import Case
from fatops.bench.networks import minkowski_models, spconv_models
from fatops.bench.networks.network import Network, Step, replayed
from fatops.bench.results import GRAPH, ORIGINAL, OURS, RECORDED

# CenterPoint's grid for nuScenes.
_LIDAR_VOXEL, _LIDAR_RANGE, _MOST_VOXELS = (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3), 160_000
_GRID_MARGIN = 96  # Pointcept's.


class _OnCloud(Network):
    """In fp16, inference has fp16 weights, since spconv cannot evaluate under autocast, and training uses autocast."""

    package: str
    drop_in: str
    original_dtype: str
    """The one in which the original is timed."""
    channels: int

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.coordinates = self.voxels().to(device)
        self.sizes = {"voxels": len(self.coordinates)}
        self._features = torch.randn(len(self.coordinates), self.channels, device=device)
        self._half = case.dtype == "fp16"
        self._ours = importlib.import_module(f"fatops.dropin.stand_ins.{self.drop_in}")

    def voxels(self) -> Tensor:
        assert self.case.cloud is not None
        return torch.as_tensor(self.case.cloud.coordinates)

    def model(self, package: Any) -> nn.Module:
        raise NotImplementedError

    def implementations(self, pass_name: str) -> dict[str, Callable[[], Step]]:
        found: dict[str, Callable[[], Step]] = {}
        on_gpu = self.device.type == "cuda"
        original = peers.installed(self.package) if self.case.dtype == self.original_dtype else None
        if original and on_gpu:
            found[ORIGINAL] = lambda: self._eager(original(), pass_name)
        found[OURS] = lambda: self._eager(self._ours, pass_name)
        if pass_name == "inference" and self.case.parameters["recorded"]:
            recorded = functools.lru_cache(maxsize=None)(self._recorded)
            found[RECORDED] = lambda: functools.partial(recorded(), self._features, self.coordinates)
            if on_gpu:
                found[GRAPH] = lambda: replayed(self._padded(recorded()))
        return found

    def _eager(self, package: Any, pass_name: str) -> Step:
        training = pass_name == "training"
        dtype = torch.float16 if self._half and not training else torch.float32
        model, features = self.built(lambda: self.model(package)).to(dtype).train(training), self._features.to(dtype)
        return self.step(model, lambda: model(features, self.coordinates), pass_name, self._half and training)

    def _recorded(self) -> sparse.Network:
        model = self.built(lambda: self.model(self._ours)).eval()
        return sparse.record(model, self._features, self.coordinates, torch.float16 if self._half else None)

    def _padded(self, network: sparse.Network) -> Step:
        """With room for an eighth more rows in each map."""
        frame = self._features, self.coordinates
        capacity, rows = [rows + rows // 8 for rows in network.count_rows(*frame)], len(network(*frame))
        return lambda: network.run_padded(*frame, capacity)[0][:rows]


class MinkUNet(_OnCloud):
    package, drop_in, original_dtype, channels = "MinkowskiEngine", "minkowski_engine", "fp32", 3

    def model(self, package: Any) -> nn.Module:
        return minkowski_models.MinkUNet34C(package, self.channels, self.case.parameters["own_blocks"])


class SpUNet(_OnCloud):
    package, drop_in, original_dtype, channels = "spconv.pytorch", "spconv.pytorch", "fp16", spconv_models.CHANNELS

    def model(self, package: Any) -> nn.Module:
        last_item, *last_voxel = self.coordinates.amax(0).tolist()
        return spconv_models.SpUNet(package, [last + _GRID_MARGIN for last in last_voxel], last_item + 1)


class CenterPoint(SpUNet):
    """It cuts the cloud's points into voxels of its own."""

    def voxels(self) -> Tensor:
        assert self.case.cloud is not None
        scans = [torch.as_tensor(points).float() for points in self.case.cloud.scans]
        voxels = [sparse.hard_voxelize(scan, _LIDAR_VOXEL, _LIDAR_RANGE, 1, _MOST_VOXELS).cells for scan in scans]
        return sparse.batch_coordinates(voxels)

    def model(self, package: Any) -> nn.Module:
        x, y, z = sparse.voxel_grid_size(_LIDAR_VOXEL, _LIDAR_RANGE)
        return spconv_models.CenterPointBackbone(package, [z + 1, y, x], int(self.coordinates[:, 0].max()) + 1)
