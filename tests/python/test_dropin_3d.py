"""The box and point functions of OpenPCDet, mmcv and pointnet2, called as those projects call them."""

import importlib
import math
import sys

import numpy as np
import pytest
import torch
from test_boxes import scene
from torch.testing import assert_close

import fatops
from fatops import dropin
from fatops.dropin.stand_ins import (
    mmcv_extension,
    mmcv_polygons,
    pcdet_iou3d_nms,
    pcdet_pointnet2_stack,
    pcdet_roiaware_pool3d,
    pointnet2_extension,
)
from fatops.reference import geometry_with_numpy as reference

BEV = [0, 1, 3, 4, 6]


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_openpcdet_imports_with_nothing_built(install):
    names = [name for name in dropin.served() if name.startswith("pcdet.ops.")]
    install({f"{name.rpartition('.')[0].replace('.', '/')}/__init__.py": "" for name in names})
    install({"pcdet/__init__.py": "from .version import __version__"})
    dropin.enable()
    modules = {name.rpartition(".")[2]: importlib.import_module(name) for name in names}
    assert sys.modules["pcdet"].__version__ == "0.6.0+0000000"
    assert modules["iou3d_nms_cuda"].nms_gpu(torch.ones(2, 7), torch.zeros(2, dtype=torch.long), 0.5) == 1
    with pytest.raises(NotImplementedError, match=r"does not provide pcdet\.ops\.bev_pool\.bev_pool_ext\.forward"):
        modules["bev_pool_ext"].forward()


def test_a_projects_own_version_and_pointnet2_stay(install):
    install({"pcdet/version.py": "__version__ = 'own'", "pointnet2/__init__.py": "own = 1", "pointops.py": "1 / 0"})
    dropin.enable()
    import pcdet.version
    import pointnet2._ext

    assert (pcdet.version.__version__, pointnet2.own, pointnet2._ext.__fatops__) == ("own", 1, True)
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("pointops")


def test_pointnet2_is_served_with_its_package(install):
    dropin.enable()
    import pointnet2._ext as extension

    assert extension.furthest_point_sampling(torch.eye(3)[None], 2).tolist() == [[0, 1]]


@pytest.mark.parametrize(("version", "is_ours"), [("2.1.0", True), ("1.4.0", False)])
def test_a_working_mmcv_keeps_its_3d_functions_only_before_version_2(install, version, is_ours):
    original = """
        def nms_rotated(): return "theirs"
        sigmoid_focal_loss_forward = nms_rotated
    """
    install({"mmcv/__init__.py": f"__version__ = '{version}'", "mmcv/_ext.py": original})
    dropin.enable()
    from mmcv import _ext

    assert _ext.nms_rotated.__module__.startswith("fatops") == is_ours
    assert _ext.sigmoid_focal_loss_forward() == "theirs"


def test_overlaps(device):
    a, b = scene(9, 6), scene(9, 6)
    expected = {measure: reference.box_overlap(a.numpy(), b.numpy(), measure) for measure in ("area", "iou", "iof")}
    a, b = a.to(device), b.to(device)
    for function, operands, options, truth in [
        (pcdet_iou3d_nms.boxes_overlap_bev_gpu, (a, b), {}, expected["area"]),
        (pcdet_iou3d_nms.boxes_iou_bev_cpu, (a, b), {}, expected["iou"]),
        (pcdet_iou3d_nms.paired_boxes_overlap_bev_gpu, (a, b), {}, expected["area"].diagonal()[:, None]),
        (mmcv_extension.iou3d_boxes_overlap_bev_forward, (a, b), {}, expected["area"]),
        (mmcv_extension.box_iou_rotated, (a[:, BEV], b[:, BEV]), {"mode_flag": 1}, expected["iof"].ravel()),
        (mmcv_extension.box_iou_rotated, (a[:, BEV], b[:, BEV]), {"aligned": True}, expected["iou"].diagonal()),
    ]:
        output = a.new_full(truth.shape, math.nan)
        function(*operands, output, **options)
        np.testing.assert_allclose(output.cpu(), truth, atol=1e-5)


@pytest.mark.parametrize("ignore_angle", [False, True])
def test_nms_of_sorted_boxes(device, ignore_angle):
    boxes = scene(80, 10).to(device)
    expected = fatops.nms(boxes, None, 0.2, ignore_angle=ignore_angle).tolist()
    keep = torch.zeros(80, dtype=torch.long)
    count = (pcdet_iou3d_nms.nms_normal_gpu if ignore_angle else pcdet_iou3d_nms.nms_gpu)(boxes, keep, 0.2)
    assert keep[:count].tolist() == expected
    keep, count = keep.to(device) * 0, torch.tensor(0, device=device)
    function = mmcv_extension.iou3d_nms3d_normal_forward if ignore_angle else mmcv_extension.iou3d_nms3d_forward
    function(boxes, keep, count, nms_overlap_thresh=0.2)
    assert keep[:count].tolist() == expected


def test_mmcvs_rotated_nms_ignores_labels(device):
    dets, scores = (
        torch.cat([scene(80, 10)[:, BEV], torch.arange(80)[:, None]], 1).to(device),
        torch.rand(80).to(device),
    )
    order = scores.argsort(descending=True)
    kept = mmcv_extension.nms_rotated(dets, scores, order, dets[order], dets[:, 5], 0.2, True)
    assert torch.equal(kept, fatops.nms(dets[:, :5], scores, 0.2))


def test_mmcvs_offset_widens_every_box(device):
    boxes, scores = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1]], device=device), torch.tensor([1.0, 2], device=device)
    assert mmcv_extension.nms(boxes, scores, iou_threshold=0.3, offset=0).tolist() == [1, 0]
    assert mmcv_extension.nms(boxes, scores, iou_threshold=0.3, offset=1).tolist() == [1]


def test_each_project_has_its_own_margin_and_z(device):
    box = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0]], device=device)
    points = torch.tensor([[1, 0, 0], [1.005, 0, 0], [0, 0, -0.5], [0, 0, 1.5]], device=device)
    for function, is_batched, expected in [
        (pcdet_roiaware_pool3d.points_in_boxes_gpu, True, [[0, -1, 0, -1]]),
        (pcdet_roiaware_pool3d.points_in_boxes_cpu, False, [[1, 1, 1, 0]]),
        (mmcv_extension.points_in_boxes_part_forward, True, [[-1, -1, -1, 0]]),
        (mmcv_extension.points_in_boxes_all_forward, True, [[[0], [0], [0], [1]]]),
        (mmcv_extension.points_in_boxes_cpu_forward, False, [[0, 0, 0, 1]]),
    ]:
        output = ints(expected, device).fill_(7)
        function(*((box[None], points[None]) if is_batched else (box, points)), output)
        assert output.tolist() == expected


def test_only_pointnet2_passes_over_points_near_the_origin(device):
    points = torch.tensor([[[9.0, 0, 0], [0.01, 0, 0], [5, 0, 0], [8, 0, 0]]], device=device)
    assert pointnet2_extension.furthest_point_sampling(points, 4).tolist() == [[0, 2, 3, 0]]
    ours, theirs = ints([[7] * 3], device), ints([[7] * 3], device)
    pcdet_pointnet2_stack.farthest_point_sampling_wrapper(1, 4, 3, points, None, ours)
    mmcv_extension.furthest_point_sampling_forward(points, None, theirs, b=1, n=4, m=3)
    assert ours.tolist() == theirs.tolist() == [[0, 1, 2]]


def test_an_empty_ball_is_marked_in_column_0(device):
    points = torch.tensor([[0.0, 0, 0], [5, 0, 0], [0, 0, 0]], device=device)
    counts, output = ints([1, 2], device), ints([[0] * 3] * 3, device)
    pcdet_pointnet2_stack.ball_query_wrapper(2, 3, 1.0, 3, points[[1, 0, 1]], counts, points, counts, output)
    assert output.tolist() == [[-1, 0, 0], [1, 1, 1], [0, 0, 0]]


def test_grouping_and_its_gradient(device):
    features, grad = torch.randn(5, 4, device=device, requires_grad=True), torch.randn(3, 4, 2, device=device)
    indices, feature_counts, index_counts = (
        ints([[1, 1], [0, 2], [2, 1]], device),
        ints([2, 3], device),
        ints([1, 2], device),
    )
    expected = features[torch.tensor([[1, 1], [2, 4], [4, 3]])].transpose(1, 2)
    output, gradient = torch.empty_like(grad), torch.zeros_like(features)
    pcdet_pointnet2_stack.group_points_wrapper(2, 3, 4, 2, features, feature_counts, indices, index_counts, output)
    pcdet_pointnet2_stack.group_points_grad_wrapper(
        2, 3, 4, 5, 2, grad, indices, index_counts, feature_counts, gradient
    )
    assert_close((output, gradient), (expected, torch.autograd.grad(expected, features, grad)[0]))
    with pytest.raises(ValueError, match="indices must lie within their own cloud, got 2"):
        pcdet_pointnet2_stack.group_points_wrapper(
            2, 3, 4, 2, features, feature_counts, indices + 1, index_counts, output
        )
    with pytest.raises(ValueError, match="feature_counts must be at least 0 and add up to the 5 rows"):
        pcdet_pointnet2_stack.group_points_wrapper(2, 3, 4, 2, features, index_counts, indices, index_counts, output)


def test_an_empty_cloud_is_grouped_as_zeros(device):
    features, output = torch.ones(1, 1, device=device), torch.full((2, 1, 1), math.nan, device=device)
    counts, indices, index_counts = (ints(values, device) for values in ([1, 0], [[0], [0]], [1, 1]))
    pcdet_pointnet2_stack.group_points_wrapper(2, 2, 1, 1, features, counts, indices, index_counts, output)
    assert output.flatten().tolist() == [1, 0]


def test_voxelisation(device):
    points = torch.tensor([[1.5, 0, 0, 7], [9, 0, 0, 8], [0, 0, 1, 9], [1, 0, 0, 6]], device=device)
    grid = torch.ones(3), torch.tensor([0.0, 0, 0, 2, 2, 2])
    voxels, cells, counts = points.new_zeros(3, 2, 4), ints([[0] * 3] * 3, device), ints([0] * 3, device)
    number = torch.tensor(0)
    mmcv_extension.hard_voxelize_forward(
        points, *grid, voxels, cells, counts, number, max_points=2, max_voxels=3, NDim=3
    )
    assert (number.item(), counts.tolist(), voxels[..., 3].tolist()) == (2, [2, 1, 0], [[7, 6], [9, 0], [0, 0]])
    assert cells.tolist() == [[0, 0, 1], [1, 0, 0], [0, 0, 0]]
    mmcv_extension.dynamic_voxelize_forward(points[:3], *grid, cells, NDim=3)
    assert cells.tolist() == [[0, 0, 1], [-1, -1, -1], [1, 0, 0]]


@pytest.mark.parametrize("weights", [[], [2.0, 3, 4]])
def test_focal_loss(device, weights):
    logits = torch.cat([torch.randn(4, 3), torch.tensor([[30.0, -30, 25]])]).to(device)
    target = torch.tensor([0, 2, -1, 3, 1], device=device)
    exact = logits.double().requires_grad_()
    p, q, is_target = exact.sigmoid(), (-exact).sigmoid(), target[:, None] == torch.arange(3, device=device)
    expected = torch.where(is_target, -0.25 * q**1.5 * p.log(), -0.75 * p**1.5 * q.log())
    expected = expected * (exact.new_tensor([[2], [4], [1], [1], [3]]) if weights else 1)
    loss, slopes, weight = torch.empty_like(logits), torch.empty_like(logits), logits.new_tensor(weights)
    mmcv_extension.sigmoid_focal_loss_forward(logits, target, weight, loss, gamma=1.5, alpha=0.25)
    mmcv_extension.sigmoid_focal_loss_backward(logits, target, weight, slopes, gamma=1.5, alpha=0.25)
    assert_close((loss, slopes), (expected.float(), torch.autograd.grad(expected.sum(), exact)[0].float()))


def test_a_label_above_the_background_is_never_a_loss(device):
    logits, target = torch.zeros(2, 3, device=device), torch.tensor([3, 4], device=device)
    loss = torch.empty_like(logits)
    arguments = (logits, target, logits.new_empty(0), loss, 2.0, 0.25)
    if device == "cpu":
        with pytest.raises(ValueError, match="target must be at most 3, the background, got 4"):
            mmcv_extension.sigmoid_focal_loss_forward(*arguments)
    else:
        mmcv_extension.sigmoid_focal_loss_forward(*arguments)
        assert loss.isnan().tolist() == [[False] * 3, [True] * 3]


def test_the_vertex_sort(device):
    vertices, mask = torch.zeros(1, 3, 24, 2), torch.zeros(1, 3, 24, dtype=torch.bool)
    vertices[0, :2, [1, 3, 5, 8, 9]] = torch.tensor([[-1.0, -1], [1, 1], [1, 1], [1, -1], [-1, 1]])
    mask[0, 0, [1, 3, 5, 8, 9]], mask[0, 1, [1, 3]], vertices[0, 2] = True, True, math.nan
    got = mmcv_extension.diff_iou_rotated_sort_vertices_forward(vertices.to(device), mask.to(device), mask.sum(2))
    assert got.tolist() == [[[3, 9, 1, 8, 3, 10, 10, 10, 10], [8] * 9, [8] * 9]]


def corners_of(boxes):
    own = boxes[..., None, 3:5] / 2 * boxes.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    turned = torch.view_as_complex(own) * torch.exp(1j * boxes[..., 6:])
    return (torch.view_as_real(turned) + boxes[..., None, :2])[None]


def test_the_differentiable_intersection(device):
    a, b, way = scene(40, 4).double(), scene(40, 4).double(), torch.randn(2, 40, 7).double()

    def exact(step):
        return torch.from_numpy(reference.box_overlap(*(torch.stack([a, b]) + step * way).numpy(), "area")).diagonal()

    leaves = torch.stack([a, b]).to(device).requires_grad_()
    area, polygon = mmcv_polygons.oriented_box_intersection_2d(*map(corners_of, leaves))
    x, y = polygon[0].detach().cpu().unbind(-1)
    assert_close(area[0].detach().cpu(), exact(0), rtol=0, atol=1e-5)
    assert_close((x[:, :-1] * y[:, 1:] - y[:, :-1] * x[:, 1:]).sum(1) / 2, exact(0))
    slopes = (torch.autograd.grad(area.sum(), leaves)[0].cpu() * way).sum((0, 2))
    assert_close(slopes, (exact(1e-6) - exact(-1e-6)) / 2e-6, rtol=0, atol=1e-6)


def test_identical_boxes_far_away_share_their_whole_area(device):
    boxes = scene(300, 120).to(device).requires_grad_()
    area, _ = mmcv_polygons.oriented_box_intersection_2d(corners_of(boxes), corners_of(boxes.detach()))
    assert_close(area[0], boxes[:, 3] * boxes[:, 4], rtol=1e-4, atol=0)
    assert torch.autograd.grad(area.sum(), boxes)[0].abs().max() < 10


def test_another_form_of_box_is_refused():
    with pytest.raises(ValueError, match=r"boxes must have shape \[N, 7\], got \[2, 5\]"):
        pcdet_iou3d_nms.nms_gpu(torch.ones(2, 5), torch.zeros(2, dtype=torch.long), 0.5)
    with pytest.raises(ValueError, match=r"keep must have shape \[2\], got \[1\]"):
        pcdet_iou3d_nms.nms_gpu(torch.ones(2, 7), torch.zeros(1, dtype=torch.long), 0.5)
