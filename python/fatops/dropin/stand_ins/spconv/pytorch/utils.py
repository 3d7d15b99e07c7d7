"""The voxeliser for PyTorch's tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fatops import sparse
from fatops._for_dropins import as_float, as_int, expect_tensor


class PointToVoxel:
    """`fatops.sparse.hard_voxelize` in float32, on the device of the points. `grid_size` and cells are (z, y, x)."""

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = "cpu",
    ) -> None:
        self._size = [as_float("vsize_xyz", value) for value in vsize_xyz]
        self._range = [as_float("coors_range_xyz", value) for value in coors_range_xyz]
        self.grid_size = list(sparse.voxel_grid_size(self._size, self._range))[::-1]
        self.num_point_features = as_int("num_point_features", num_point_features, 3)
        self.max_num_voxels = as_int("max_num_voxels", max_num_voxels, 1)
        self.max_num_points_per_voxel = as_int("max_num_points_per_voxel", max_num_points_per_voxel, 1)
        self.device = torch.device(device)

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        """The voxels [M, max points, features], their int32 cells [M, 3] and their int32 numbers of points [M]."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """Also gives each point's voxel, or -1. `empty_mean` pads a voxel with the mean of its points."""
        expect_tensor("the points", pc)
        if pc.shape[1:] != (self.num_point_features,):
            raise ValueError(f"the points must have shape [N, {self.num_point_features}], got {list(pc.shape)}")
        limits = (self.max_num_points_per_voxel, self.max_num_voxels)
        voxels, cells, counts, ids = sparse.hard_voxelize(pc.detach().float(), self._size, self._range, *limits)
        if empty_mean:
            present = counts[:, None, None]
            is_padding = torch.arange(voxels.shape[1], device=pc.device)[:, None] >= present
            voxels = torch.where(is_padding, voxels.sum(1, keepdim=True) / present, voxels)
        return voxels, cells, counts, ids


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: Any = 0) -> Tensor:
    """For each point, its voxel's row, or `invalid_value` if it has none."""
    features, ids = seg_res_features, pc_voxel_id.to(seg_res_features.device).long()
    if bool(((ids < -1) | (ids >= len(features))).any()):
        raise ValueError(
            f"pc_voxel_id must be from -1 to {len(features) - 1}, got {int(ids.min())} to {int(ids.max())}"
        )
    return torch.cat([features, features.new_full((1, *features.shape[1:]), invalid_value)])[ids]
