"""fatops in place of the furthest point sampling of `pointnet2._ext`."""

from __future__ import annotations

import torch
from torch import Tensor

import fatops
from fatops._for_dropins import expect_floats

__all__ = ["furthest_point_sampling"]


def furthest_point_sampling(points: Tensor, picks: int) -> Tensor:
    """Like the original, it takes points near the origin for padding. Moved onto point 0, they are never picked."""
    expect_floats("points", points, 3, "[B, N, 3]")
    points = points.detach()
    is_padding = points.square().sum(2, keepdim=True) <= 1e-3
    return fatops.furthest_point_sample(torch.where(is_padding, points[:, :1], points), picks)
