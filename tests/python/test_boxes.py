"""Rotated overlaps, NMS and points in boxes, against polygons clipped in fp64."""

import math

import numpy as np
import pytest
import torch
from comparing import with_gaps

import fatops
from fatops.reference import geometry_with_numpy as reference

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def scene(count, extent=20.0, side=4.0):
    """Boxes of 7 columns."""
    return torch.cat(
        [(torch.rand(count, 3) - 0.5) * extent, (torch.rand(count, 3) + 0.1) * side, torch.randn(count, 1) * 4], 1
    )


def paired_reference(a, b):
    return [reference.box_overlap(first[None], second[None]).item() for first, second in zip(a.numpy(), b.numpy())]


@pytest.mark.parametrize("measure", ["iou", "iof", "area"])
def test_overlaps_of_all_pairs(device, measure, poisoned):
    a, b = scene(70), scene(45)[:, [0, 1, 3, 4, 6]]
    expected = reference.box_overlap(a.numpy(), b.numpy(), measure)
    got = fatops.box_overlap(with_gaps(a.to(device)), b.to(device), measure).cpu().numpy()
    np.testing.assert_allclose(got, expected, rtol=2e-6, atol=2e-6)
    assert ((got == 0) == (expected == 0)).all()


@pytest.mark.parametrize("side", [0.2, 4])
@pytest.mark.parametrize("change", ["half turn", "quarter turn", "slide", "tremble"])
def test_sides_that_coincide_far_from_the_origin(device, change, side):
    a = scene(200, 150, side)
    b = a.clone()
    if change == "half turn":
        b[:, 6] += math.pi
    elif change == "quarter turn":
        b[:, 6], b[:, 3], b[:, 4] = a[:, 6] + math.pi / 2, a[:, 4], a[:, 3]
    elif change == "slide":
        b[:, :2] += torch.rand(200, 1) * side * torch.stack([a[:, 6].cos(), a[:, 6].sin()], 1)
    else:
        b += torch.randn(200, 7) * 1e-5
    got = fatops.box_overlap(a.to(device), b.to(device), paired=True)
    np.testing.assert_allclose(got.cpu(), paired_reference(a, b), rtol=0, atol=5e-6)


def test_a_box_covers_itself_exactly(device):
    boxes = scene(500, 150).to(device)
    assert fatops.box_overlap(boxes, boxes, paired=True).tolist() == [1] * 500


def test_touching_empty_and_non_finite_boxes_overlap_nothing(device):
    others = [[2, 0, 2, 2, 0], [2, 2, 2, 2, 0], [0, 0, 0, 1, 0], [0, 0, -1, -1, 0], [0, 0, 1e30, 1e30, 0]]
    others += [
        [value if column == at else 1 for column in range(5)] for at in range(5) for value in (math.nan, math.inf)
    ]
    boxes = torch.tensor([[0, 0, 2, 2, 0], *others], device=device)
    for measure in ("iou", "iof", "area"):
        assert not fatops.box_overlap(boxes[:1], boxes[1:], measure).any()
        assert not fatops.box_overlap(boxes[1:], boxes[:1], measure).any()
    assert fatops.nms(boxes[[0, *range(2, len(boxes))]], None, 0.0).tolist() == list(range(len(others)))


def test_overlaps_have_no_gradient():
    boxes = scene(3).requires_grad_()
    with pytest.raises(RuntimeError, match="box_overlap has no gradient"):
        fatops.box_overlap(boxes, boxes).sum().backward()


@pytest.mark.parametrize("threshold", [0, 0.1, 0.5])
@pytest.mark.parametrize("form", ["rotated", "ignore_angle", "corners"])
def test_nms(device, form, threshold, poisoned):
    boxes, scores = scene(150), torch.randint(-5, 30, (150,)).float()
    seen = boxes if form == "rotated" else boxes * torch.tensor([1, 1, 1, 1, 1, 1, 0])
    expected = reference.nms(reference.box_overlap(seen.numpy(), seen.numpy()), scores.numpy(), threshold).tolist()
    if form == "corners":
        boxes = torch.cat([boxes[:, :2] - boxes[:, 3:5] / 2, boxes[:, :2] + boxes[:, 3:5] / 2], 1)
    arguments = boxes.to(device), scores.to(device), threshold
    assert fatops.nms(*arguments, ignore_angle=form == "ignore_angle").tolist() == expected
    padded = fatops.nms(*arguments, ignore_angle=form == "ignore_angle", padded=True)
    assert padded.tolist() == expected + [-1] * (150 - len(expected))


def test_an_iou_equal_to_the_threshold_suppresses_nothing(device):
    boxes = torch.tensor([[0.0, 0, 4, 2, 0], [1, 0, 2, 2, 0]], device=device)
    assert fatops.nms(boxes, None, 0.5).tolist() == [0, 1]
    assert fatops.nms(boxes, None, 0.499).tolist() == [0]


def test_nms_of_several_bands_agrees_with_the_overlaps(device):
    boxes, scores = scene(9000, 60), torch.rand(9000)
    kept = fatops.nms(boxes.to(device), scores.to(device), 0.05).cpu()
    order = scores.sort(descending=True, stable=True)[1]
    ranks = order.argsort()
    is_covered = (fatops.box_overlap(boxes[kept], boxes) > 0.05) & (ranks[kept, None] < ranks)
    assert torch.equal(kept, order[~is_covered.any(0)[order]])


def test_a_chain_of_overlaps_keeps_every_other_box(device):
    left = torch.arange(9000.0, device=device)
    boxes = torch.stack([left, left * 0, left + 1.5, left * 0 + 1], 1)
    assert fatops.nms(boxes, -left, 0.1).tolist() == list(range(0, 9000, 2))


def test_the_memory_of_nms_is_linear(device, allocations):
    boxes = scene(100_000).to(device)
    assert 0 < len(fatops.nms(boxes, boxes[:, 2].contiguous(), 0.1)) < 2000
    assert sum(allocations) < 10e6


@on_gpu
def test_both_devices_give_the_same_bits(device):
    boxes, scores, points = scene(30_000, 150), torch.rand(30_000), (torch.rand(1, 20_000, 3) - 0.5) * 150
    for function, operands in (
        (fatops.box_overlap, (boxes[:1000], boxes[:2000])),
        (lambda *given: fatops.nms(*given, 0.3), (boxes, scores)),
        (fatops.points_in_boxes, (points, boxes[None, :3000])),
    ):
        assert torch.equal(function(*[operand.to(device) for operand in operands]).cpu(), function(*operands))


@pytest.mark.parametrize("margin", [0, 0.01])
def test_points_in_boxes(device, margin, poisoned):
    points, boxes = (torch.rand(2, 700, 3) - 0.5) * 10, scene(300, 10).view(2, 150, 7)
    expected = torch.from_numpy(reference.points_in_boxes_mask(points.numpy(), boxes.numpy(), margin)).int()
    points, boxes = points.to(device), boxes.to(device)
    assert torch.equal(fatops.points_in_boxes_mask(points, boxes, margin=margin).cpu(), expected)
    first = expected.argmax(1).masked_fill(expected.sum(1) == 0, -1)
    assert fatops.points_in_boxes(points, boxes, margin=margin).tolist() == first.tolist()


def test_a_box_holds_its_top_and_bottom_but_not_its_sides(device):
    points = torch.tensor([[[0.0, 0, 3], [0, 0, -3], [1, 0, 0], [0, 2, 0], [0, 0, 6]]], device=device)
    box = torch.tensor([[[0.0, 0, 0, 2, 4, 6, 0]]], device=device)
    assert fatops.points_in_boxes(points, box).tolist() == [[0, 0, -1, -1, -1]]
    assert fatops.points_in_boxes(points, box, margin=1e-5, z_is_bottom=True).tolist() == [[0, -1, 0, 0, 0]]


def test_numpy_arrays_and_no_boxes():
    assert fatops.nms(np.zeros((0, 7)), np.zeros(0), 0.5).shape == (0,)
    assert fatops.nms(np.ones((2, 5)), np.array([1, 2.0]), 0.5).tolist() == [1]
    assert fatops.box_overlap(np.ones((2, 5)), np.ones((0, 7))).shape == (2, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fatops.box_overlap(scene(2), torch.ones(2, 6)), r"b must have shape \[N, 5 or 7\], got \[2, 6\]"),
        (lambda: fatops.box_overlap(scene(2), scene(3), paired=True), r"b must have shape \[2, any\], got \[3, 7\]"),
        (lambda: fatops.box_overlap(scene(2), scene(2), "giou"), "measure must be one of iou, iof, area"),
        (lambda: fatops.nms(scene(2).long(), None, 0.5), "boxes must be float16"),
        (lambda: fatops.nms(scene(2), None, -1), "threshold must be at least 0, got -1"),
        (lambda: fatops.nms(scene(1).expand(2**20 + 1, 7), None, 0.5), "the number of boxes must be between 0 and"),
        (lambda: fatops.points_in_boxes(torch.ones(4, 3), scene(2)), r"points must have shape \[B, N, 3\]"),
    ],
)
def test_names_the_wrong_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()
