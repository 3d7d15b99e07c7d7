"""fatops in place of OpenPCDet's `pointnet2_stack_cuda`. The sizes that it is given are read from the tensors."""

from __future__ import annotations

import torch
from torch import Tensor

import fatops
from fatops._for_dropins import as_index, expect_counts, expect_floats, expect_rank, run_into
from fatops.dropin._buffers import expect_shape, fill

__all__ = ["ball_query_wrapper", "farthest_point_sampling_wrapper", "group_points_grad_wrapper", "group_points_wrapper"]


def farthest_point_sampling_wrapper(b: int, n: int, m: int, points: Tensor, scratch: Tensor, output: Tensor) -> int:
    run_into("furthest_point_sample", (points, m), output)
    return 1


def ball_query_wrapper(
    b: int,
    m: int,
    radius: float,
    neighbors: int,
    centres: Tensor,
    centre_counts: Tensor,
    points: Tensor,
    point_counts: Tensor,
    output: Tensor,
) -> int:
    """An empty ball is -1 and then zeros."""
    found = fatops.ball_query(
        points, centres, radius, neighbors, point_counts=point_counts, centre_counts=centre_counts
    )
    fill("output", output, found)
    output[:, 1:].clamp_(min=0)
    return 1


def _clouds(
    features: Tensor, feature_counts: Tensor, indices: Tensor, index_counts: Tensor, name: str, grouped: Tensor
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each cloud's part of `features` [N, C], `indices` [M, K] and `grouped` [M, C, K]."""
    indices = as_index("indices", indices).long()
    expect_rank("indices", indices, 2, "[M, K]")
    expect_shape(name, grouped, (indices.shape[0], features.shape[1], indices.shape[1]))
    expect_rank("index_counts", as_index("index_counts", index_counts), 1, "[B]")
    expect_shape("feature_counts", as_index("feature_counts", feature_counts), index_counts.shape)
    sizes = expect_counts("feature_counts", feature_counts, features.shape[0])
    balls = expect_counts("index_counts", index_counts, indices.shape[0])
    parts = zip(features.detach().split(sizes), indices.split(balls), grouped.detach().split(balls))
    clouds = [part for part in parts if part[2].numel()]
    ends = torch.stack([end for _, own, _ in clouds for end in torch.aminmax(own)]).tolist() if clouds else []
    for (rows, _, _), lowest, highest in zip(clouds, ends[::2], ends[1::2]):
        # An empty cloud's balls name its row 0, and the caller discards them.
        if lowest < 0 or highest >= max(rows.shape[0], 1):
            raise ValueError(f"indices must lie within their own cloud, got {lowest if lowest < 0 else highest}")
    return clouds


def group_points_wrapper(
    b: int,
    m: int,
    c: int,
    k: int,
    features: Tensor,
    feature_counts: Tensor,
    indices: Tensor,
    index_counts: Tensor,
    output: Tensor,
) -> int:
    """`features` [N, C] to `output` [M, C, K]."""
    expect_floats("features", features, 2, "[N, C]")
    for rows, own, grouped in _clouds(features, feature_counts, indices, index_counts, "output", output):
        if not rows.numel():
            grouped.zero_()
            continue
        torch.gather(rows.T.expand(own.shape[0], -1, -1), 2, own[:, None].expand_as(grouped), out=grouped)
    return 1


def group_points_grad_wrapper(
    b: int,
    m: int,
    c: int,
    n: int,
    k: int,
    grad_output: Tensor,
    indices: Tensor,
    index_counts: Tensor,
    feature_counts: Tensor,
    grad_features: Tensor,
) -> int:
    """Adds to `grad_features`."""
    expect_floats("grad_features", grad_features, 2, "[N, C]")
    for rows, own, grouped in _clouds(grad_features, feature_counts, indices, index_counts, "grad_output", grad_output):
        if rows.numel():
            rows.index_add_(0, own.flatten(), grouped.transpose(1, 2).flatten(0, 1))
    return 1
