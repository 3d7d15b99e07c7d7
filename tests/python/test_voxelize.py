"""Hard and dynamic voxelisation, against a loop over the points."""

import math

import numpy as np
import pytest
import torch

from fatops import sparse

SIZE, RANGE, GRID = [0.3, 0.2, 0.5], [-1, -0.6, 0, 1.1, 0.6, 1], (7, 6, 2)


def cell_of(point):
    cell = np.floor((point[:3] - np.float32(RANGE[:3])) / np.float32(SIZE))
    return tuple(int(index) for index in cell[::-1]) if ((cell >= 0) & (cell < GRID)).all() else (-1, -1, -1)


def cloud(count):
    points = torch.randn(count, 5)
    points[::3] = (points[::3] * 10).round() / 10  # On the borders of cells.
    points[5::50, 1], points[6::50, 0] = math.nan, math.inf
    return points


@pytest.mark.parametrize(("count", "max_points", "max_voxels"), [(900, 3, 1000), (900, 2, 20), (900, 1, 0), (0, 4, 9)])
def test_hard_voxels_hold_their_first_points(device, count, max_points, max_voxels):
    points = cloud(count)
    members = {}
    for index, point in enumerate(points.numpy()):
        cell = cell_of(point)
        if cell[0] >= 0 and (cell in members or len(members) < max_voxels):
            members.setdefault(cell, []).append(index)
    padded, owners = torch.zeros(len(members), max_points, 5), torch.full((count,), -1)
    for voxel, indices in enumerate(members.values()):
        padded[voxel, : len(indices)], owners[indices] = points[indices[:max_points]], voxel

    got = sparse.hard_voxelize(points.to(device), SIZE, RANGE, max_points, max_voxels)
    assert torch.equal(got.points.cpu(), padded)
    assert got.cells.tolist() == [list(cell) for cell in members]
    assert got.counts.tolist() == [min(len(indices), max_points) for indices in members.values()]
    assert torch.equal(got.voxel_of_point.cpu(), owners)
    assert got.cells.dtype == got.counts.dtype == torch.int32


def test_cells_outside_the_grid_are_marked_in_every_column(device):
    points = cloud(900)
    cells = sparse.voxel_cells(points.to(device), SIZE, RANGE)
    assert cells.tolist() == [list(cell_of(point)) for point in points.numpy()]


def test_the_grid_rounds_halves_up():
    assert sparse.voxel_grid_size(SIZE, torch.tensor(RANGE)) == GRID
    assert sparse.voxel_grid_size([1, 1, 1], [0, 0, 0, 2.5, 2.4, 0.5]) == (3, 2, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.zeros(4, 2)}, r"points must have shape \[n, 3 or more\], got \[4, 2\]"),
        ({"voxel_size": [1, 0, 1]}, "voxel_size must be above 0"),
        ({"voxel_size": [1, 1]}, "voxel_size must be 3 finite numbers"),
        ({"point_range": [1, 0, 0, 0, 1, 1]}, "point_range must be three minima and three maxima"),
        ({"max_points": 0}, "max_points must be between 1 and"),
    ],
)
def test_names_the_wrong_argument(change, message):
    given = {"points": torch.zeros(4, 3), "voxel_size": SIZE, "point_range": RANGE, "max_points": 1, "max_voxels": 1}
    with pytest.raises(ValueError, match=message):
        sparse.hard_voxelize(**{**given, **change})
