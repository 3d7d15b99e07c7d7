"""The voxelisers for NumPy arrays. They touch no GPU, so they work in forked loader workers."""

from __future__ import annotations

from typing import Any

import numpy as np

from fatops._for_dropins import as_tensor
from fatops.dropin.stand_ins.cumm import tensorview

from .pytorch.utils import PointToVoxel


def _voxelize(voxelizer: PointToVoxel, points: np.ndarray, empty_mean: bool = False) -> list[np.ndarray]:
    return [part.numpy() for part in voxelizer(as_tensor("points", points), empty_mean=empty_mean)]


class Point2VoxelCPU3d:
    """`spconv.pytorch.utils.PointToVoxel` for the arrays of `cumm.tensorview`."""

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        limits = (max_num_voxels, max_num_points_per_voxel)
        self._voxelizer = PointToVoxel(vsize_xyz, coors_range_xyz, num_point_features, *limits)
        self.grid_size = self._voxelizer.grid_size

    def point_to_voxel(self, points: tensorview.Tensor, clear_voxels: bool = True) -> tuple[tensorview.Tensor, ...]:
        return self._run(points, False)

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return self._run(points, True)

    def _run(self, points: tensorview.Tensor, empty_mean: bool) -> tuple[tensorview.Tensor, ...]:
        if not hasattr(points, "numpy_view"):
            raise TypeError(f"points must come from cumm.tensorview.from_numpy, got {type(points).__name__}")
        return tuple(map(tensorview.from_numpy, _voxelize(self._voxelizer, points.numpy_view(), empty_mean)))


class VoxelGenerator:
    """The voxeliser of version 1. Its attributes are in the order (x, y, z), and its cells (z, y, x)."""

    def __init__(self, voxel_size: Any, point_cloud_range: Any, max_num_points: int, max_voxels: int = 20000) -> None:
        self.voxel_size = np.array(voxel_size, np.float32)
        self.point_cloud_range = np.array(point_cloud_range, np.float32)
        self.max_num_points_per_voxel, self._max_voxels = max_num_points, max_voxels
        self.grid_size = np.array(self._voxelizer(3, None).grid_size[::-1], np.int64)

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        """The voxels [M, max_num_points, C], their cells [M, 3] and their numbers of points [M]."""
        channels = max(np.shape(points)[1:2], default=3)
        return tuple(_voxelize(self._voxelizer(channels, max_voxels), points))

    def _voxelizer(self, channels: int, max_voxels: int | None) -> PointToVoxel:
        limits = (max_voxels or self._max_voxels, self.max_num_points_per_voxel)
        return PointToVoxel(self.voxel_size, self.point_cloud_range, channels, *limits)


class VoxelGeneratorV2(VoxelGenerator):
    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        voxels, cells, counts = super().generate(points, max_voxels)
        return {"voxels": voxels, "coordinates": cells, "num_points_per_voxel": counts, "voxel_num": len(counts)}


def rbbox_iou(*arguments: Any, **keywords: Any) -> Any:
    """CenterPoint imports this and does not call it."""
    raise NotImplementedError("fatops' drop-in for spconv has no overlaps of polygons: use fatops' box operators")


rbbox_intersection = rbbox_iou
