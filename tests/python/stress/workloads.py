"""Calls on batches of independent items, which between them reach the kernels of every operator.

A large batch repeats a few items, so a call on those few tells what each of its results must be.
"""

import functools
import math
from typing import Callable, NamedTuple, Sequence

import torch
from samples import with_gradients
from torch import nn

import fatops
from fatops import sparse
from fatops._ops import modulation, sparse_conv
from fatops._ops.modulation_kernels import CHANGE_LAYOUT

PERIOD = 3
VOXELS = 499


class Workload(NamedTuple):
    function: Callable
    shapes: Sequence  # Of one item of each operand. None is a power of two, so an index that wraps finds other values.
    dtype: torch.dtype = torch.float16
    weights: Sequence = ()  # The shapes of further operands, in fp32, which all the items share.
    largest: int = 0  # An item's elements in the call's largest array, if that is not the first operand.
    has_gradients: bool = True
    synchronises: bool = False

    def __call__(self, operands):
        return with_gradients(self.function, operands) if self.has_gradients else [self.function(*operands)]

    def few_items(self, device):
        weights = [(torch.rand(shape, device=device) - 0.25) / math.prod(shape) ** 0.5 for shape in self.weights]
        return [torch.rand(PERIOD, *shape, device=device).to(self.dtype) for shape in self.shapes] + weights

    def repeats_to_reach(self, elements):
        return -(-elements // (PERIOD * (self.largest or math.prod(self.shapes[0]))))

    def repeated(self, operands, repeats):
        items, weights = operands[: len(self.shapes)], operands[len(self.shapes) :]
        return [operand.repeat(repeats, *[1] * (operand.ndim - 1)) for operand in items] + weights


def assert_alike(got, expected, dtype):
    """`got` is `expected` over and over, but for the rounding of a calculation in `dtype`."""
    # Sums in another order may round the other way, and the gradients start from the rounded result.
    rounding = 4 * torch.finfo(dtype).eps if dtype == torch.float16 else 1e-5
    allowed = (rounding * expected.abs().max()).item() if expected.is_floating_point() else 0
    assert expected.any()
    for part in got.reshape(-1, *expected.shape).chunk(64):
        assert (part - expected).abs().max().item() <= allowed


def lowpass(taps, x):
    """It is made on the device, so that a graph can capture it."""
    window = torch.hann_window(taps + 2, periodic=False, device=x.device)[1:-1]
    window = window / window.sum()
    return window.outer(window) if taps == 4 else window


def blurred(x):
    return modulation.activate(x, None, blur=modulation.Blur(lowpass(4, x), (2, 1, 2, 1), 1))[0]


def filtered_between_scales(x):
    scale, f = x.new_ones(len(x), 19), lowpass(12, x)
    return modulation.filter_scaled(x, scale, scale, f, f, scale[0], 2, 2, (11, 10, 11, 10))


def filtered_lrelu(taps, padding):
    return lambda x: fatops.filtered_lrelu(x, *[lowpass(taps, x)] * 2, up=2, down=2, padding=padding)


def scaled_lrelu(x, scale):
    return modulation.activate(x, scale, activation=modulation.Activation("lrelu"))[0]


def modulated_layer(x, styles):
    return fatops.modulated_conv2d(x, x.new_ones(8, x.shape[1], 3, 3), styles, padding=1)


def attend(value, locations, weights):
    return fatops.ms_deform_attn(value, [(33, 31), (17, 15)], None, locations, weights)


def deform_conv(outputs):
    def convolve(x, offset):
        weight = x.new_full((outputs, x.shape[1], 3, 3), 1 / (9 * x.shape[1]))
        return fatops.deform_conv2d(x, offset, weight, padding=1)

    return convolve


def voxels_of(x):
    """The same scattered voxels for each item of x, which is [items, VOXELS, channels]."""
    cell = torch.arange(VOXELS, device=x.device, dtype=torch.int32) * 7 % 1000
    item = torch.arange(len(x), device=x.device, dtype=torch.int32)[:, None]
    axes = [torch.div(cell, step, rounding_mode="floor") % 10 for step in (1, 10, 100)]
    return torch.stack(torch.broadcast_tensors(item, *axes), dim=2).flatten(0, 1)


def convolve_voxels(x, weight):
    kernel_map = fatops.KernelMap(fatops.CoordinateMap(voxels_of(x)), kernel_size=round(len(weight) ** (1 / 3)))
    with torch.autocast(x.device.type, torch.float16):
        return fatops.sparse_conv(x.flatten(0, 1), weight, kernel_map).reshape(len(x), VOXELS, -1)


def normalize_voxels(x):
    norm, relu = sparse.BatchNorm(x.shape[2]).to(x.device), sparse.Pointwise(nn.ReLU())
    return relu(norm(sparse.SparseTensor(x.flatten(0, 1), voxels_of(x)))).features.reshape(x.shape)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            sparse.Convolution(5, 136),
            sparse.Pointwise(nn.Tanh()),
            sparse.Convolution(136, 16, 2, stride=2),
            sparse.InstanceNorm(16),
            sparse.Convolution(16, 8, 2, stride=2, transposed=True),
        )

    def forward(self, features, coordinates):
        x = sparse.SparseTensor(features, coordinates)
        return self.layers(x).slice(x).features


@functools.lru_cache(None)
def recorded_encoder(device):
    x = torch.rand(PERIOD, VOXELS, 5, device=device)
    return sparse.record(Encoder().to(device).eval(), x.flatten(0, 1), voxels_of(x), torch.float16)


def run_network(x):
    return recorded_encoder(x.device)(x.flatten(0, 1), voxels_of(x)).reshape(len(x), VOXELS, -1)


def run_padded_network(x):
    network, inputs = recorded_encoder(x.device), (x.flatten(0, 1), voxels_of(x))
    return network.run_padded(*inputs, network.count_rows(*inputs))[0].reshape(len(x), VOXELS, -1)


def overlap_with_first_items(boxes):
    rows = boxes.flatten(0, 1)
    return fatops.box_overlap(rows, rows[: PERIOD * boxes.shape[1]]).reshape(*boxes.shape[:2], -1)


WORKLOADS = {
    "bias_act": Workload(lambda x: fatops.bias_act(x, x.new_ones(33), act="lrelu"), [(33, 129, 127)]),
    "upfirdn2d": Workload(lambda x: fatops.filter2d(x, lowpass(4, x)), [(9, 129, 127)]),
    "narrow_blur": Workload(lambda x: fatops.filter2d(x, lowpass(4, x)), [(9, 65, 63)], torch.float32),
    "long_blur": Workload(lambda x: fatops.filter2d(x, lowpass(61, x)), [(9, 129, 127)]),
    "filtered_lrelu": Workload(filtered_lrelu(12, 11), [(9, 130, 126)]),
    "filtered_lrelu_with_short_filters": Workload(filtered_lrelu(10, 9), [(9, 130, 126)]),
    "filtered_lrelu_scaled": Workload(filtered_between_scales, [(24, 66, 62)], has_gradients=False),
    "modulated_activation": Workload(scaled_lrelu, [(40, 129, 127), (40,)]),
    "modulated_activation_of_odd_width": Workload(scaled_lrelu, [(35, 129, 127), (35,)]),
    "modulated_blur": Workload(blurred, [(40, 129, 127)], has_gradients=False),
    "modulated_conv2d_in_inference": Workload(modulated_layer, [(40, 129, 127), (40,)], has_gradients=False),
    "change_of_layout": Workload(lambda x: CHANGE_LAYOUT(x, 40, True), [(35, 129, 127)], has_gradients=False),
    "deform_attn": Workload(
        attend,
        [(1278, 8, 32), (50, 8, 2, 4, 2), (50, 8, 2, 4)],
    ),
    "encoder_attention": Workload(
        lambda value, *samples: attend(value, *(operand.float() for operand in samples)),
        [(1278, 8, 32), (1278, 8, 2, 4, 2), (1278, 8, 2, 4)],
    ),
    "dcnv4": Workload(functools.partial(fatops.dcnv4, groups=5), [(33, 31, 160), (33, 31, 136)]),
    "deform_conv2d": Workload(deform_conv(24), [(40, 33, 31), (18, 33, 31)]),
    "wide_deform_conv": Workload(deform_conv(136), [(128, 33, 31), (18, 33, 31)]),
    "deform_conv_on_rgb": Workload(deform_conv(8), [(3, 33, 31), (18, 33, 31)], largest=18 * 33 * 31),
    "deform_conv_in_fp32": Workload(
        functools.partial(fatops.deform_conv2d, padding=1),
        [(72, 33, 31), (18, 33, 31)],
        torch.float32,
        weights=[(24, 72, 3, 3), (24,)],
    ),
    "grouped_deform_conv": Workload(
        functools.partial(fatops.deform_conv2d, padding=1), [(24, 33, 31), (18, 33, 31)], weights=[(16, 12, 3, 3)]
    ),
    "flow_projection": Workload(lambda flow: fatops.flow_projection(flow, None, True), [(2, 129, 127)]),
    "flow_projection_with_holes": Workload(fatops.flow_projection, [(2, 33, 31)]),
    "filter_interpolation": Workload(fatops.filter_interpolation, [(67, 65, 63), (2, 65, 63), (16, 65, 63)]),
    "correlation": Workload(fatops.correlation, [(97, 33, 36), (97, 33, 36)]),
    "wide_sparse_conv": Workload(convolve_voxels, [(VOXELS, 136)], weights=[(27, 136, 72)], synchronises=True),
    "sparse_conv_on_rgb": Workload(
        convolve_voxels, [(VOXELS, 3)], weights=[(125, 3, 32)], largest=125 * VOXELS, synchronises=True
    ),
    "sparse_linear_in_fp64": Workload(
        lambda x: sparse_conv.DENSE(x.flatten(0, 1), x[0, :40].repeat(1, 5), x.new_ones(200)),
        [(VOXELS, 40)],
        torch.float64,
        largest=200 * VOXELS,
        has_gradients=False,
    ),
    "sparse_batch_norm": Workload(normalize_voxels, [(VOXELS, 136)], synchronises=True),
    "recorded_network": Workload(
        run_network, [(VOXELS, 5)], largest=136 * VOXELS, synchronises=True, has_gradients=False
    ),
    "padded_network": Workload(
        run_padded_network, [(VOXELS, 5)], largest=136 * VOXELS, synchronises=True, has_gradients=False
    ),
    "box_overlap": Workload(
        overlap_with_first_items, [(331, 7)], torch.float32, largest=PERIOD * 331 * 331, has_gradients=False
    ),
    "points_in_boxes": Workload(fatops.points_in_boxes, [(12007, 3), (5, 7)], torch.float32, has_gradients=False),
    "points_in_boxes_mask": Workload(
        fatops.points_in_boxes_mask, [(1201, 3), (33, 7)], torch.float32, largest=33 * 1201, has_gradients=False
    ),
    "furthest_point_sample": Workload(
        functools.partial(fatops.furthest_point_sample, picks=7), [(12007, 3)], torch.float32, has_gradients=False
    ),
    "ball_query": Workload(
        functools.partial(fatops.ball_query, radius=0.1, neighbors=9),
        [(12007, 3), (1001, 3)],
        torch.float32,
        has_gradients=False,
    ),
}
