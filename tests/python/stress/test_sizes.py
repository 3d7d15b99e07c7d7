"""Operands beyond 32-bit indices, and costs that stay in proportion to the size."""

import functools

import pytest
import torch
from samples import with_gradients

import fatops
from fatops._ops import modulation

pytestmark = [pytest.mark.stress, pytest.mark.parametrize("device", ["cuda"], indirect=True)]

MANY_ELEMENTS = 2**31 + 2**24
USUAL_ELEMENTS = 2**25
MANY_VOXELS = 20_000_000
USUAL_VOXELS = 300_000
PERIOD = 3

# Each operator's function, and the shapes of one batch item of its operands, the largest first. No size is a power of
# two, so an index that wraps round lands on other values.
DENSE = {
    "bias_act": (lambda x: fatops.bias_act(x, x.new_ones(33), act="lrelu"), [(33, 129, 127)]),
    "upfirdn2d": (lambda x: fatops.filter2d(x, lowpass(4, x.device)), [(9, 129, 127)]),
    "filtered_lrelu": (
        lambda x: fatops.filtered_lrelu(x, *[lowpass(12, x.device)] * 2, up=2, down=2, padding=11),
        [(9, 130, 126)],
    ),
    "modulated_activation": (
        lambda x, scale: modulation.activate(x, scale, activation=modulation.Activation("lrelu"))[0],
        [(40, 129, 127), (40,)],
    ),
    "modulated_blur": (lambda x: Unrecorded.apply(x, blurred), [(40, 129, 127)]),
    "filtered_lrelu_scaled": (lambda x: Unrecorded.apply(x, filtered_between_scales), [(24, 66, 62)]),
    "deform_attn": (
        lambda value, *samples: fatops.ms_deform_attn(value, [(33, 31), (17, 15)], None, *samples),
        [(1278, 8, 32), (50, 8, 2, 4, 2), (50, 8, 2, 4)],
    ),
    "dcnv4": (functools.partial(fatops.dcnv4, groups=5), [(33, 31, 160), (33, 31, 136)]),
    "deform_conv": (
        lambda x, offset: fatops.deform_conv2d(x, offset, x.new_full((24, 40, 3, 3), 1 / 360), padding=1),
        [(40, 33, 31), (18, 33, 31)],
    ),
    "flow_projection": (lambda flow: fatops.flow_projection(flow, None, True), [(2, 129, 127)]),
    "filter_interpolation": (fatops.filter_interpolation, [(67, 65, 63), (2, 65, 63), (16, 65, 63)]),
    "correlation": (fatops.correlation, [(97, 33, 36), (97, 33, 36)]),
}
each_dense_operator = pytest.mark.parametrize("name", DENSE)


@functools.lru_cache(None)
def lowpass(taps, device):
    return fatops.setup_filter(torch.hann_window(taps + 2, periodic=False)[1:-1], device)


class Unrecorded(torch.autograd.Function):
    """For kernels that run only where no gradient is wanted. They keep the shape, so they stand for their gradient."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return function(x).contiguous()

    @staticmethod
    def backward(ctx, grad):
        return ctx.function(grad).contiguous(), None


def blurred(x):
    return modulation.activate(x, None, blur=modulation.Blur(lowpass(4, x.device), (2, 1, 2, 1), 1))[0]


def filtered_between_scales(x):
    scale, f = x.new_ones(len(x), 19), lowpass(12, x.device)
    return modulation.filter_scaled(x, scale, scale, f, f, scale[0], 2, 2, (11, 10, 11, 10))


def periodic_operands(name, elements, device):
    """A few random batch items, and the same repeated until the first operand has `elements`."""
    few = [torch.rand(PERIOD, *shape, device=device).half() for shape in DENSE[name][1]]
    repeats = -(-elements // few[0].numel())
    return few, [operand.repeat(repeats, *[1] * (operand.ndim - 1)) for operand in few]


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


def assert_in_proportion(work_of_size, usual):
    (time, memory), (tenfold_time, tenfold_memory) = (cost_of(work_of_size(size)) for size in (usual, 10 * usual))
    assert tenfold_time <= 12 * time
    assert tenfold_memory <= 12 * memory


@each_dense_operator
def test_every_batch_item_is_right_beyond_2_to_the_31_elements(device, name):
    few, many = periodic_operands(name, MANY_ELEMENTS, device)
    for got, expected in zip(*(with_gradients(DENSE[name][0], operands) for operands in (many, few))):
        # Sums in another order may round the other way, and the gradients start from the rounded result.
        allowed = 4 * torch.finfo(expected.dtype).eps * expected.abs().max()
        for part in got.reshape(-1, *expected.shape).chunk(64):
            assert (part - expected).abs().max() <= allowed


@each_dense_operator
def test_cost_follows_the_size(device, name):
    def work_of_size(elements):
        return functools.partial(with_gradients, DENSE[name][0], periodic_operands(name, elements, device)[1])

    assert_in_proportion(work_of_size, USUAL_ELEMENTS)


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


@pytest.mark.parametrize("cloud", CLOUDS)
def test_cost_follows_the_number_of_points(device, cloud):
    assert_in_proportion(
        lambda points: functools.partial(count_neighbors, CLOUDS[cloud](points, device), 32), USUAL_VOXELS
    )
