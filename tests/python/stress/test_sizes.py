"""Operands beyond 32-bit indices, and costs that stay in proportion to the size."""

import functools

import pytest
import torch
from samples import with_gradients
from workloads import WORKLOADS, assert_alike

import fatops

pytestmark = [pytest.mark.stress, pytest.mark.parametrize("device", ["cuda"], indirect=True)]

MANY_ELEMENTS = 2**31 + 2**24
USUAL_ELEMENTS = 2**25
MANY_VOXELS = 20_000_000
USUAL_VOXELS = 300_000
MOST_BOXES = 2**20

each_workload = pytest.mark.parametrize("workload", WORKLOADS.values(), ids=list(WORKLOADS))


def cost_of(work):
    """The least milliseconds of a few runs, and the most bytes that one allocates."""
    work()
    torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times), torch.cuda.max_memory_allocated() - before


def assert_in_proportion(work_of_size, usual, time_exponent=1):
    (time, memory), (tenfold_time, tenfold_memory) = (cost_of(work_of_size(size)) for size in (usual, 10 * usual))
    assert tenfold_time <= 1.2 * 10**time_exponent * time
    assert tenfold_memory <= 12 * memory


@each_workload
def test_every_batch_item_is_right_beyond_2_to_the_31_elements(device, workload):
    few, repeats = workload.few_items(device), workload.repeats_to_reach(MANY_ELEMENTS)
    got, expected = workload(workload.repeated(few, repeats)), workload(few)
    first_weight = len(got) - len(workload.weights)
    for many, alone in zip(got[:first_weight], expected):
        assert_alike(many, alone, workload.dtype)
    # The items beyond 2^31 elements give 0.8% of these sums.
    for total, alone in zip(got[first_weight:], expected[first_weight:]):
        assert ((total / repeats - alone).abs().max() / alone.abs().max()).item() <= 2e-3


@each_workload
def test_cost_follows_the_size(device, workload):
    def work_of_size(repeats):
        return functools.partial(workload, workload.repeated(workload.few_items(device), repeats))

    assert_in_proportion(work_of_size, workload.repeats_to_reach(USUAL_ELEMENTS))


def pairs_of_boxes(count, device):
    """Boxes 2n and 2n + 1 overlap each other and no third, and the second has the higher score."""
    index = torch.arange(count, device=device)
    x, y = (torch.div(index, step, rounding_mode="floor") % 1000 * 4.0 for step in (2, 2000))
    ones = torch.ones_like(x)
    return torch.stack([x, y, 2 * ones, ones, index % 2 * 0.1], dim=1), index.float()


def test_nms_of_the_most_boxes(device):
    kept = fatops.nms(*pairs_of_boxes(MOST_BOXES, device), 0.5)
    assert torch.equal(kept, torch.arange(MOST_BOXES - 1, 0, -2, device=device))


def test_nms_takes_time_for_each_pair_and_memory_for_each_box(device):
    def work_of_size(count):
        return functools.partial(fatops.nms, *pairs_of_boxes(count, device), 0.5)

    assert_in_proportion(work_of_size, 20_000, time_exponent=2)


def solid_block(points, device):
    """Rows (0, x, y, z) that fill layers of 100 x 100 voxels, in a random order."""
    index = torch.randperm(points, device=device, dtype=torch.int32)
    x, y, z = (torch.div(index, step, rounding_mode="floor") for step in (1, 100, 10_000))
    return torch.stack([torch.zeros_like(index), x % 100, y % 100, z], dim=1)


def line(points, device):
    return torch.nn.functional.pad(torch.arange(points, device=device, dtype=torch.int32)[:, None], (3, 0))


CLOUDS = {
    "solid": solid_block,
    "all equal": lambda points, device: solid_block(points, device) * 0,
    "multiples of 65536": lambda points, device: solid_block(points, device) * 65536,
    "on one line": line,
}


def count_neighbors(coordinates, channels):
    """Convolves ones with ones. Returns the result, and the gradients of its half square."""
    kernel_map = fatops.KernelMap(fatops.CoordinateMap(coordinates))
    features = torch.ones(len(kernel_map.input), channels, device=coordinates.device)
    weight = torch.eye(channels, device=coordinates.device).repeat(27, 1, 1)
    return with_gradients(lambda x, w: fatops.sparse_conv(x, w, kernel_map), [features, weight])


def test_twenty_million_voxels(device):
    coordinates = solid_block(MANY_VOXELS, device)
    position, last = coordinates[:, 1:], coordinates[:, 1:].amax(0)
    inside_on_each_axis = 3.0 - (position == 0).float() - (position == last).float()
    neighbors = inside_on_each_axis.prod(1, keepdim=True)
    output, grad_features, grad_weight = count_neighbors(coordinates, 16)
    assert (output == neighbors).all()
    torch.testing.assert_close(grad_features.double().sum(0), (neighbors.double() ** 2).sum().expand(16))
    torch.testing.assert_close(grad_weight[13], neighbors.double().sum().float().expand(16, 16), rtol=1e-3, atol=0)


@pytest.mark.parametrize("voxels", [USUAL_VOXELS, MANY_VOXELS // 10])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_cost_follows_the_number_of_points(device, cloud, voxels):
    assert_in_proportion(lambda points: functools.partial(count_neighbors, CLOUDS[cloud](points, device), 32), voxels)
