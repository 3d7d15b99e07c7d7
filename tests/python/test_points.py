"""Furthest point sampling and ball query, against loops over every point."""

import math

import numpy as np
import pytest
import torch
from comparing import with_gaps

import fatops
from fatops.reference import geometry_with_numpy as reference

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


def cloud(form, *sizes):
    points = torch.randn(*sizes, 3) * torch.tensor([10, 10, 1])
    if form == "cells":  # Ties are common.
        return points.round()
    if form == "strays":
        points[..., 3::97, 0], points[..., 5::89, 1], points[..., 7, 2] = math.nan, -math.inf, 1e30
    return points + 1e4 if form == "distant" else points


FORMS = pytest.mark.parametrize("form", ["plain", "cells", "strays", "distant"])


@FORMS
@pytest.mark.parametrize(("batch", "count", "picks"), [(3, 700, 100), (2, 9000, 10), (2, 9000, 200), (1, 150_000, 70)])
def test_sampling(device, form, batch, count, picks, poisoned):
    points = cloud(form, batch, count)
    got = fatops.furthest_point_sample(points.to(device), picks)
    assert got.dtype == torch.int32
    assert got.tolist() == [reference.furthest_point_sample(each, picks).tolist() for each in points.numpy()]


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(("batch", "count"), [(1, 180_000), (1, 1_200_000), (7, 100_000), (40, 20_000), (200, 9000)])
def test_both_devices_pick_the_same(device, batch, count):
    points = cloud("plain", batch, count)
    got = fatops.furthest_point_sample(points.to(device), 1500)
    assert torch.equal(got.cpu(), fatops.furthest_point_sample(points, 1500))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_sampling_on_a_gpu_with_no_room_for_whole_teams(device):
    points = cloud("plain", 1, 400_000)
    expected, points = fatops.furthest_point_sample(points, 2000), points.to(device)
    results = []
    for stream in [torch.cuda.Stream() for _ in range(8)]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results += [fatops.furthest_point_sample(points[:, :count], 2000) for count in (9000, 400_000)]
    torch.cuda.synchronize()
    assert all(torch.equal(result.cpu(), expected) for result in results[1::2])
    assert all(torch.equal(result, results[0]) for result in results[::2])


@pytest.mark.parametrize("copies", [1, 3000])
def test_once_no_distinct_point_is_left_the_picks_are_0(device, copies):
    points = torch.tensor([[0.0, 0, 0], [1, 0, 0], [3, 0, 0]], device=device).repeat(1, copies, 1)
    assert fatops.furthest_point_sample(points, 50).tolist() == [[0, 2, 1] + [0] * 47]


@FORMS
@pytest.mark.parametrize(("radius", "neighbors"), [(0.4, 16), (2, 33), (1e20, 5), (0, 1)])
def test_ball_query(device, form, radius, neighbors, poisoned):
    points, centres = cloud(form, 2, 5001), cloud(form, 2, 100)
    expected = [reference.ball_query(*pair, radius, neighbors) for pair in zip(points.numpy(), centres.numpy())]
    got = fatops.ball_query(with_gaps(points.to(device)), centres.to(device), radius, neighbors)
    np.testing.assert_array_equal(got.cpu(), expected)


def test_clouds_end_to_end(device, poisoned):
    counts = {"point_counts": [300, 0, 4500, 7, 1], "centre_counts": [20, 3, 40, 0, 5]}
    points, centres = (cloud("plain", sum(sizes)) for sizes in counts.values())
    pairs = zip(points.split(counts["point_counts"]), centres.split(counts["centre_counts"]))
    expected = np.concatenate([reference.ball_query(own.numpy(), around.numpy(), 3, 8) for own, around in pairs])
    given = {name: torch.tensor(sizes, device=device) for name, sizes in counts.items()}
    np.testing.assert_array_equal(
        fatops.ball_query(points.to(device), centres.to(device), 3, 8, **given).cpu(), expected
    )


def test_a_point_at_the_radius_is_outside(device):
    points = torch.tensor([[[5.0, 0, 0], [3, 4, 0], [0, 0, -4.999]]], device=device)
    assert fatops.ball_query(points, points[:, :1] * 0, 5, 2).tolist() == [[[2, 2]]]


@pytest.mark.parametrize("counts", [[1, 2], [5, -1]])
def test_wrong_counts_are_refused_on_both_devices(device, counts):
    rows, right = torch.zeros(4, 3, device=device), torch.tensor([2, 2], device=device)
    with pytest.raises(ValueError, match="centre_counts must"):
        fatops.ball_query(rows, rows, 1, 2, point_counts=right, centre_counts=right.new_tensor(counts))


def test_numpy_arrays_and_empty_results():
    points = cloud("plain", 1, 50).numpy()
    assert fatops.furthest_point_sample(points, 0).shape == (1, 0)
    assert fatops.furthest_point_sample(points[:0], 4).shape == (0, 4)
    assert fatops.ball_query(points[:, :0], points[:, :1], 1, 2).tolist() == [[[-1, -1]]]
    assert fatops.ball_query(points, points[:, :0], 1, 2).shape == (1, 0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: fatops.furthest_point_sample(rows, 2), r"points must have shape \[B, N, 3\], got \[4, 3\]"),
        (lambda rows: fatops.furthest_point_sample(rows[None], -1), "picks must be between 0 and"),
        (lambda rows: fatops.ball_query(rows[None], rows[None], math.nan, 2), "radius must be finite"),
        (lambda rows: fatops.ball_query(rows, rows, 1, 2, point_counts=torch.tensor([4])), "centre_counts must be an"),
    ],
)
def test_names_the_wrong_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(4, 3))
