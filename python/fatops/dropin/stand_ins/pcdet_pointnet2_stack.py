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


def _rows(indices: Tensor, index_counts: Tensor, feature_counts: Tensor, feature_rows: int) -> Tensor:
    """[M * K], counted from the first cloud. An empty cloud's balls name its row 0, and the caller discards them."""
    indices, index_counts = as_index("indices", indices), as_index("index_counts", index_counts)
    expect_rank("indices", indices, 2, "[M, K]")
    expect_rank("index_counts", index_counts, 1, "[B]")
    expect_shape("feature_counts", feature_counts, index_counts.shape)
    expect_counts("index_counts", index_counts, len(indices))
    expect_counts("feature_counts", feature_counts, feature_rows)
    ends, sizes = feature_counts.cumsum(0), as_index("feature_counts", feature_counts)
    clouds = torch.stack([ends - sizes, sizes.clamp(min=1).long()], 1)
    starts, limits = clouds.repeat_interleave(index_counts.long(), 0, output_size=len(indices)).split(1, 1)
    is_outside = (indices < 0) | (indices >= limits)
    if is_outside.any():
        raise ValueError(f"indices must lie within their own cloud, got {indices[is_outside][0]}")
    return (indices + starts).flatten().clamp_(max=feature_rows - 1)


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
    rows, channels = _rows(indices, index_counts, feature_counts, len(features)), features.shape[1]
    gathered = features.detach().index_select(0, rows) if len(features) else features.new_zeros(len(rows), channels)
    fill("output", output, gathered.view(*indices.shape, channels).transpose(1, 2))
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
    rows = _rows(indices, index_counts, feature_counts, len(grad_features))
    expect_shape("grad_output", grad_output, (indices.shape[0], grad_features.shape[1], indices.shape[1]))
    if len(grad_features):
        grad_features.detach().index_add_(0, rows, grad_output.detach().transpose(1, 2).flatten(0, 1))
    return 1
