"""The small operators of mmcv, detectron2 and FlowNet2, against loops that follow their definitions."""

import itertools
import math
import sys

import numpy as np
import pytest
import torch
from comparing import assert_matches, with_gaps
from torch.nn.functional import conv2d, grid_sample, pad
from torch.testing import assert_close

from fatops import dropin
from fatops.dropin.stand_ins import channel_norm_extension, mmcv_roi_align, resample2d_extension
from fatops.dropin.stand_ins import mmcv_extension as ext


def exact(*tensors):
    return [tensor.detach().double().cpu().requires_grad_() for tensor in tensors]


def overlap(a, b, offset, over_first=False):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + offset, 0) * max(y2 - y1 + offset, 0)

    shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return shared / (area(*a) if over_first else area(*a) + area(*b) - shared)


def whole_boxes(count):
    corners = torch.randint(0, 12, (count, 2))
    return torch.cat([corners, corners + torch.randint(1, 9, (count, 2))], 1).float()


@pytest.mark.parametrize(("mode", "offset"), list(itertools.product([0, 1], [0, 1])))
def test_overlaps(device, dtype, mode, offset):
    a, b = whole_boxes(5).to(device, dtype), whole_boxes(6).to(device, dtype)
    expected = [[overlap(one, other, offset, mode) for other in b.tolist()] for one in a.tolist()]
    expected, pairs, rows = torch.tensor(expected, dtype=torch.float64), a.new_empty(5, 6), a.new_empty(5)
    ext.bbox_overlaps(a, b, pairs, mode=mode, aligned=False, offset=offset)
    ext.bbox_overlaps(a, b[:5], rows, mode=mode, aligned=True, offset=offset)
    assert_matches(pairs, expected)
    assert_matches(rows, expected.diagonal())


def test_the_overlap_of_empty_boxes_has_its_divisor_floored_at_the_offset(device):
    ious = torch.empty(2, 1, device=device)
    for offset in (0, 1):
        box = torch.tensor([[3.0, 3, 3 - offset, 3 - offset]], device=device)
        ext.bbox_overlaps(box, box, ious[offset], aligned=True, offset=offset)
    assert_close(ious.cpu(), torch.tensor([[math.nan], [0]]), equal_nan=True)


def soft_nms_by_hand(boxes, scores, threshold, sigma, lowest, method, offset):
    """In fp32, since rounding decides which scores tie."""
    live, picked = [[box, score, index] for index, (box, score) in enumerate(zip(boxes, scores))], 0
    while picked < len(live):
        best = max(range(picked, len(live)), key=lambda place: live[place][1])
        live[picked], live[best] = live[best], live[picked]
        place = picked + 1
        while place < len(live):
            iou = np.float32(overlap(live[picked][0], live[place][0], offset))
            factors = [iou < threshold, 1 - iou * (iou >= threshold), np.exp(-iou * iou / sigma)]
            live[place][1] *= np.float32(factors[method])
            if live[place][1] < lowest:
                live[place] = live[-1]
                live.pop()
            else:
                place += 1
        picked += 1
    return [[*box, score] for box, score, _ in live], [index for *_, index in live]


@pytest.mark.parametrize(("method", "offset", "count"), [(0, 0, 60), (0, 1, 60), (1, 0, 60), (2, 1, 60), (1, 0, 0)])
def test_soft_nms_and_the_order_of_its_ties(device, method, offset, count):
    boxes, scores = whole_boxes(count).to(device), torch.randint(2, 5, (count,), device=device) / 4
    rows, indices = soft_nms_by_hand(boxes.cpu().numpy(), scores.cpu().numpy(), 0.25, 0.5, 0.3125, method, offset)
    dets, before = boxes.new_zeros(count, 5), scores.clone()
    kept = ext.softnms(
        boxes, scores, dets, iou_threshold=0.25, sigma=0.5, min_score=0.3125, method=method, offset=offset
    )
    assert (kept.tolist(), kept.dtype) == (indices, torch.int64)
    assert_close((dets[: len(rows)], scores), (dets.new_tensor(rows).view(-1, 5), before))


def read_clamped(image, y, x):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return image.new_zeros(len(image))
    down = (1 - (torch.arange(height).double() - min(max(y, 0), height - 1)).abs()).clamp(min=0)
    across = (1 - (torch.arange(width).double() - min(max(x, 0), width - 1)).abs()).clamp(min=0)
    return image @ across @ down


def roi_align_by_hand(images, rois, ratio, average, aligned):
    """Bins of 2 x 4, at half scale."""
    bins = []
    for image, *box in rois:
        x1, y1, x2, y2 = (value / 2 - aligned / 2 for value in box)
        high, wide = ((side if aligned else max(side, 1)) / n for side, n in ((y2 - y1, 2), (x2 - x1, 4)))
        rows, columns = (ratio or math.ceil(side) for side in (high, wide))
        for i, j in itertools.product(range(2), range(4)):
            samples = [
                read_clamped(images[image], y1 + (i + (u + 0.5) / rows) * high, x1 + (j + (v + 0.5) / columns) * wide)
                for u, v in itertools.product(range(rows), range(columns))
            ]
            if samples:
                bins.append(torch.stack(samples).mean(0) if average else torch.stack(samples).max(0)[0])
            else:
                bins.append(images.new_full([3], 0 if average else math.nan))
    return torch.stack(bins).view(len(rois), 2, 4, 3).permute(0, 3, 1, 2)


def roi_align(images, rois, grad, ratio=0, average=1, aligned=True):
    output, grad_input = torch.empty_like(grad), torch.ones_like(images)
    positions = [images.new_empty(0 if average else grad.shape) for _ in "yx"]
    scalars = {"aligned_height": 2, "aligned_width": 4, "spatial_scale": 0.5, "sampling_ratio": ratio}
    ext.roi_align_forward(images, rois, output, *positions, **scalars, pool_mode=average, aligned=aligned)
    ext.roi_align_backward(grad, rois, *positions, grad_input, **scalars, pool_mode=average, aligned=aligned)
    return output, grad_input


ROIS = [[1, 1, 2, 12, 9], [0, 4, 4, 4, 4], [0, -7, -5, 21, 15], [1, 3, 3, 4, 5], [0, 40, 40, 50, 44]]


@pytest.mark.parametrize(("ratio", "average", "aligned"), list(itertools.product([0, 2], [0, 1], [False, True])))
def test_roi_align(device, monkeypatch, ratio, average, aligned):
    monkeypatch.setattr(mmcv_roi_align, "_VALUES_AT_ONCE", 1000)
    images = with_gaps(torch.randn(2, 3, 5, 7, dtype=torch.float64, device=device))
    grad = torch.randn(5, 3, 2, 4, dtype=torch.float64, device=device)
    output, grad_input = roi_align(images, images.new_tensor(ROIS), grad, ratio, average, aligned)
    (leaf,) = exact(images)
    expected = roi_align_by_hand(leaf, ROIS, ratio, average, aligned)
    assert_matches(output, expected.detach().nan_to_num(torch.finfo(torch.float32).min))
    assert_close(output.cpu()[expected.isfinite()], expected[expected.isfinite()])
    assert_matches(grad_input, 1 + torch.autograd.grad(expected, leaf, grad.cpu())[0])


def test_roi_align_in_each_dtype(device, dtype):
    images, grad = torch.randn(2, 3, 5, 7).to(device, dtype), torch.randn(5, 3, 2, 4).to(device, dtype)
    output, grad_input = roi_align(images, images.new_tensor(ROIS), grad)
    (leaf,) = exact(images)
    expected = roi_align_by_hand(leaf, ROIS, 0, 1, True)
    assert_matches(output, expected.detach())
    assert_matches(grad_input, 1 + torch.autograd.grad(expected, leaf, grad.double().cpu())[0])


@pytest.mark.parametrize(("rois", "average"), list(itertools.product([[], [[0, 4, 4, 4, 4]]], [0, 1])))
def test_roi_align_without_samples(device, rois, average):
    images = torch.randn(2, 3, 5, 7, device=device)
    grad = images.new_ones(len(rois), 3, 2, 4)
    output, grad_input = roi_align(images, images.new_tensor(rois).view(-1, 5), grad, average=average)
    assert_close((output, grad_input), (grad * (0 if average else torch.finfo().min), torch.ones_like(images)))


@pytest.mark.parametrize("roi", [[2, 0, 0, 1, 1], [-1, 0, 0, 1, 1], [0, 0, math.nan, 1, 1], [0, 0, 0, 1e9, 1e9]])
def test_a_bad_roi_is_named(device, roi):
    images = torch.zeros(2, 3, 5, 7, device=device)
    with pytest.raises(ValueError, match=r"each of rois must be an image below 2 and a finite box .* got \["):
        roi_align(images, images.new_tensor([roi]), images.new_zeros(1, 3, 2, 4))


@pytest.mark.parametrize(
    ("window", "patch", "padding", "dilation", "step", "stride", "has_kernel"),
    [
        ((1, 1), (3, 3), (0, 0), (1, 1), (1, 1), (1, 1), True),
        ((3, 3), (5, 5), (2, 2), (1, 1), (2, 2), (2, 2), True),
        ((3, 3), (3, 3), (0, 0), (1, 1), (1, 1), (1, 1), True),
        ((3, 3), (3, 3), (1, 1), (2, 2), (1, 1), (1, 1), False),
        ((2, 3), (3, 4), (1, 0), (2, 1), (1, 2), (1, 3), False),
    ],
)
def test_correlation(device, dtype, launches, window, patch, padding, dilation, step, stride, has_kernel):
    a, b = torch.randn(2, 2, 3, 6, 8).to(device, dtype)
    first, second = exact(a, b)
    wide, ones, planes = pad(second, [9] * 4), first.new_ones(1, 3, *window), []
    for i, j in itertools.product(*map(range, patch)):
        y, x = 9 + (i - patch[0] // 2) * step[0], 9 + (j - patch[1] // 2) * step[1]
        planes.append(conv2d(first * wide[..., y : y + 6, x : x + 8], ones, None, stride, padding, dilation))
    expected = torch.cat(planes, 1).unflatten(1, patch)
    pairs = {"k": window, "patch": patch, "pad": padding, "dilation": dilation, "dilation_patch": step, "d": stride}
    sizes = {name + letter: size for name, pair in pairs.items() for letter, size in zip("HW", pair)}
    output, grad, gradients = a.new_empty(expected.shape), torch.randn(expected.shape).to(a), a.new_zeros(2, *a.shape)
    ext.correlation_forward(a, b, output, **sizes)
    ext.correlation_backward(grad, a, b, *gradients, *sizes.values())
    assert_matches(output, expected.detach())
    assert_matches(gradients, torch.stack(torch.autograd.grad(expected, (first, second), grad.double().cpu())))
    assert ("correlation_backward" in launches) == has_kernel


def resample(image, flow, grad, bilinear=True):
    results = [torch.zeros_like(tensor) for tensor in (image, image, flow)]
    resample2d_extension.forward(image, flow, results[0], 1, bilinear)
    resample2d_extension.backward(image, flow, grad, *results[1:], 1, bilinear)
    return results


def test_resampling_is_grid_sample_with_a_border(device, dtype):
    image, grad = torch.randn(2, 2, 3, 5, 7).to(device, dtype)
    flow = ((torch.randn(2, 2, 5, 7) * 8).round() / 4 + 0.125).to(device, dtype)
    pixels, moves = exact(image, flow)
    grid = torch.stack([(moves[:, 0] + torch.arange(7)) / 3, (moves[:, 1] + torch.arange(5)[:, None]) / 2], 3) - 1
    expected = grid_sample(pixels, grid, padding_mode="border", align_corners=True)
    truths = [expected.detach(), *torch.autograd.grad(expected, (pixels, moves), grad.double().cpu())]
    for got, truth in zip(resample(image, flow, with_gaps(grad)), truths):
        assert_matches(got, truth)


def test_no_flow_has_the_slope_towards_the_next_pixel(device):
    image = torch.randn(1, 1, 3, 84, device=device)
    output, _, grad_flow = resample(image, image.new_zeros(1, 2, 3, 84), torch.ones_like(image))
    assert_close((output, grad_flow[:, :1]), (image, pad(image.diff(), [0, 1])))


def test_the_nearest_pixel_takes_the_whole_gradient(device):
    image = torch.tensor([[[[10.0, 20, 30, 40]]]], device=device)
    flow = image.new_tensor([[[[0.5, -0.5, math.inf, -2.6]], [[0, 3, 0, 0]]]])
    results = [result.flatten().tolist() for result in resample(image, flow, torch.ones_like(image), bilinear=False)]
    assert results == [[20, 20, 40, 10], [1, 2, 0, 1], [0] * 8]


def test_the_channel_norm(device):
    x, grad = torch.randn(2, 3, 4, 5, device=device), with_gaps(torch.randn(2, 1, 4, 5, device=device))
    x[0, :, 0, 0] = 0
    output, grad_x, (leaf,) = torch.zeros_like(grad), torch.zeros_like(x), exact(x)
    channel_norm_extension.forward(x, output, 7)
    channel_norm_extension.backward(x, output, grad, grad_x, 7)
    expected = leaf.norm(dim=1, keepdim=True)
    assert_matches(output, expected.detach())
    assert_matches(grad_x, torch.autograd.grad(expected, leaf, grad.double().cpu())[0])


IMAGE, FLOW, BOXES = torch.zeros(1, 3, 4, 4), torch.zeros(1, 2, 4, 4), torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (resample2d_extension.forward, (IMAGE, FLOW, IMAGE, 3, True), "kernel_size must be 1, got 3"),
        (resample2d_extension.forward, (IMAGE, FLOW[:, :, 1:], IMAGE, 1), r"flow must have shape \[1, 2, 4, 4\]"),
        (resample2d_extension.backward, (IMAGE, FLOW, FLOW, IMAGE, FLOW, 1), "grad_output must have shape"),
        (channel_norm_extension.forward, (IMAGE, FLOW, 2), r"output must have shape \[1, 1, 4, 4\]"),
        (ext.bbox_overlaps, (BOXES, BOXES[:1], BOXES[:, 0], 0, True), r"bboxes2 must have shape \[2, 4\]"),
        (ext.bbox_overlaps, (BOXES, BOXES, BOXES[:, :2], 2), "mode must be between 0 and 1, got 2"),
        (ext.softnms, (BOXES, BOXES[:, 0], torch.zeros(2, 5), 0.3, 0, 0, 2, 0), "sigma must be above 0, got 0"),
        (ext.nms_match, (BOXES, 0.5), r"dets must have shape \[N, 5\]"),
        (ext.softmax_focal_loss_forward, (BOXES, torch.tensor([0, 4]), BOXES, BOXES, 2, 1), "must be below 4, got 4"),
        (ext.softnms, (BOXES, BOXES[0], torch.zeros(2, 5), 0.3, 1, 0, 2, 0), r"scores must have shape \[2\]"),
        (ext.correlation_forward, (IMAGE, IMAGE, IMAGE, 9, *[1] * 11), "padded H must be at least 9, got 6"),
        (ext.correlation_forward, (IMAGE, IMAGE, IMAGE, *[1] * 11, 0), "dW must be between 1"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_nms_match_groups_each_kept_box_with_those_it_removes():
    rows = [[0, 0, 2, 1, 0.5], [0, 0, 4, 1, 0.9], [9, 9, 9, 9, 0.7], [1, 0, 4, 1, 0.6], [0, 0, 1, 1, 0.1]]
    assert ext.nms_match(torch.tensor(rows), iou_threshold=0.5) == [[1, 3, 0], [2], [4]]


@pytest.mark.parametrize(("weights", "gamma"), [([], 2), ([2.0, 3, 4], 0.5)])
def test_softmax_focal_loss(device, weights, gamma):
    logits, target = torch.randn(4, 3, dtype=torch.float64, requires_grad=True), torch.tensor([2, 0, 1, -1])
    right = logits.softmax(1)[range(4), target]
    expected = -0.25 * (1 - right) ** gamma * right.log() * torch.tensor([4, 2, 3, 0] if weights else [1, 1, 1, 0])
    scores = torch.cat([logits.detach().softmax(1), torch.tensor([[0, 1, 0]])]).to(device)  # The last is certain.
    given = (scores, torch.tensor([*target, 1], device=device), scores.new_tensor(weights))
    loss, slopes = scores.new_empty(5), torch.empty_like(scores)
    ext.softmax_focal_loss_forward(*given, loss, gamma=gamma, alpha=0.25)
    ext.softmax_focal_loss_backward(*given, scores.new_empty(5), slopes, gamma=gamma, alpha=0.25)
    assert_matches(loss, pad(expected.detach(), [0, 1]))
    assert_matches(slopes, pad(torch.autograd.grad(expected.sum(), logits)[0], [0, 0, 0, 1]))


def test_flownet2s_modules_are_served(install):
    dropin.enable()
    import channelnorm_cuda
    import resample2d_cuda

    assert channelnorm_cuda.__file__ == channel_norm_extension.__file__
    assert resample2d_cuda.__file__ == resample2d_extension.__file__


def test_an_old_compiled_mmcv_takes_our_nms_and_keeps_its_roi_align(install):
    install({"mmcv/__init__.py": "__version__ = '1.7.0'", "mmcv/_ext.py": "nms = roi_align_forward = 'theirs'"})
    dropin.enable()
    from mmcv import _ext

    assert (_ext.nms, _ext.roi_align_forward) == (ext.nms, "theirs")


@pytest.mark.parametrize("build", ["absent", "broken", "working"])
def test_detectron2_logs_and_evaluates_with_or_without_its_extension(install, build):
    builds = {"broken": "raise ImportError", "working": "def has_cuda(): return True\nCOCOevalEvaluateImages = 1"}
    install(
        {
            "pycocotools/__init__.py": "",
            "pycocotools/cocoeval.py": "class COCOeval: pass",
            "detectron2/__init__.py": "",
            "detectron2/evaluation/__init__.py": "",
            "detectron2/evaluation/fast_eval_api.py": "from detectron2 import _C\nclass COCOeval_opt: pass",
            **({"detectron2/_C.py": builds[build]} if build in builds else {}),
        }
    )
    sys.modules.pop("fatops.dropin.stand_ins.detectron2_evaluation", None)
    dropin.enable()
    from detectron2.evaluation.fast_eval_api import _C, COCOeval_opt

    assert (_C.has_cuda(), _C.get_cuda_version(), _C.get_compiler_version()) == (build == "working", "n/a", "n/a")
    assert COCOeval_opt.__name__ == ("COCOeval_opt" if build == "working" else "COCOeval")
    if build != "working":
        with pytest.raises(NotImplementedError, match=r"does not provide detectron2\._C\.nms_rotated"):
            _C.nms_rotated()
