"""Every dense operator, layer and drop-in, with one argument at a time spoilt: the right answer, or a clear error."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from comparing import assert_matches

import fatops
import fatops.nn
from fatops.dropin._attention_functions import attend_ragged
from fatops.dropin.stand_ins import (
    correlation_extension,
    deform_attn_extension,
    depth_flow_projection_extension,
    filter_interpolation_extension,
    flow_projection_extension,
    mmcv_extension,
    rosinality_op,
    stylegan_bias_act,
    stylegan_filtered_lrelu,
    stylegan_grid_sample,
    stylegan_upfirdn2d,
)
from fatops.reference import dain_with_torch, with_torch

LEVELS, STARTS = [[3, 4], [2, 2]], [0, 12]
IMAGE, FLOW, PLANE, TAPS = (2, 3, 6, 8), (2, 2, 6, 8), (2, 1, 6, 8), (2, 16, 6, 8)
VALUE, LOCATIONS, WEIGHTS, OUTPUT = (2, 16, 2, 4), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2), (2, 3, 8)
TABLES = {"spatial_shapes": LEVELS, "level_starts": STARTS}
EXTENSION = {"value": VALUE, "sampling_locations": LOCATIONS, "attention_weights": WEIGHTS}
EXTENSION.update(value_spatial_shapes=LEVELS, value_level_start_index=STARTS)
FILTERED = {"x": IMAGE, "fu": (4,), "fd": (4,), "b": (3,), "up": 2, "down": 2, "padding": 3}


def layer(**arguments):
    return fatops.nn.MSDeformAttn(8, 2, 2, 2).to(getattr(arguments["reference_points"], "device", "cpu"))(**arguments)


def correlate_into(a, b, output):
    return correlation_extension.forward(a, b, None, None, output, 1, 1, 1, 1, 1, 1)


# A tuple is the shape of a floating-point operand.
CALLS = {
    "bias_act": (fatops.bias_act, {"x": IMAGE, "b": (3,), "act": "lrelu"}),
    "upfirdn2d": (fatops.upfirdn2d, {"x": IMAGE, "f": (4, 4), "up": 2}),
    "filtered_lrelu": (fatops.filtered_lrelu, FILTERED),
    "attention": (fatops.ms_deform_attn, {"value": VALUE, "locations": LOCATIONS, "weights": WEIGHTS, **TABLES}),
    "fused": (
        fatops.ms_deform_attn_fused,
        {"value": VALUE, "reference_points": (2, 3, 2, 4), "offsets": LOCATIONS, "logits": WEIGHTS, **TABLES},
    ),
    "dcnv3": (fatops.dcnv3, {"input": IMAGE, "offset": (*IMAGE[:3], 18), "mask": (*IMAGE[:3], 9)}),
    "dcnv4": (fatops.dcnv4, {"input": IMAGE, "offset_mask": (*IMAGE[:3], 32)}),
    "flow_projection": (fatops.flow_projection, {"flow": FLOW, "weight": PLANE}),
    "filter_interpolation": (fatops.filter_interpolation, {"image": IMAGE, "flow": FLOW, "filter": TAPS}),
    "correlation": (fatops.correlation, {"a": IMAGE, "b": IMAGE, "max_displacement": 1}),
    "deform_conv2d": (
        fatops.deform_conv2d,
        {"input": IMAGE, "offset": FLOW, "weight": (4, 3, 1, 1), "bias": (4,), "mask": PLANE},
    ),
}
OPERATORS = list(CALLS)
CALLS.update(
    layer=(
        partial(layer, input_level_start_index=STARTS),
        {
            "query": OUTPUT,
            "reference_points": (2, 3, 2, 2),
            "input_flatten": (2, 16, 8),
            "input_spatial_shapes": LEVELS,
        },
    ),
    plain_attention=(
        fatops.nn.ms_deform_attn_core_pytorch,
        {name: given for name, given in EXTENSION.items() if name != "value_level_start_index"},
    ),
    extension=(deform_attn_extension.ms_deform_attn_forward, EXTENSION),
    extension_backward=(deform_attn_extension.ms_deform_attn_backward, {**EXTENSION, "grad_output": OUTPUT}),
    mmcv_backward=(
        mmcv_extension.ms_deform_attn_backward,
        dict(EXTENSION, grad_output=OUTPUT, grad_value=VALUE, grad_sampling_loc=LOCATIONS, grad_attn_weight=WEIGHTS),
    ),
    ragged=(
        partial(attend_ragged, value_spatial_shapes=LEVELS, num_points_list=[1, 3]),
        {"value": VALUE, "sampling_locations": (2, 3, 2, 4, 2), "attention_weights": (2, 3, 2, 4)},
    ),
    plain_bias_act=(stylegan_bias_act._bias_act_ref, {"x": IMAGE, "b": (3,)}),
    plain_upfirdn2d=(stylegan_upfirdn2d._upfirdn2d_ref, {"x": IMAGE, "f": (2, 2)}),
    plain_filtered_lrelu=(stylegan_filtered_lrelu._filtered_lrelu_ref, FILTERED),
    grid_sample=(stylegan_grid_sample.grid_sample, {"input": IMAGE, "grid": (2, 3, 3, 2)}),
    rosinality_act=(rosinality_op.fused_leaky_relu, {"input": IMAGE, "bias": (3,)}),
    rosinality_upfirdn2d=(rosinality_op.upfirdn2d, {"input": IMAGE, "kernel": (4, 4)}),
    dain_correlation=(correlate_into, {"a": IMAGE, "b": IMAGE, "output": (0,)}),
    dain_projection=(
        flow_projection_extension.FlowProjectionLayer_gpu_forward,
        {"flow": FLOW, "count": PLANE, "output": FLOW, "fillhole": 1},
    ),
    dain_depth_backward=(
        depth_flow_projection_extension.DepthFlowProjectionLayer_gpu_backward,
        {
            **dict.fromkeys(["flow", "output", "grad_output", "grad_flow"], FLOW),
            **dict.fromkeys(["weight", "count", "grad_weight"], PLANE),
        },
    ),
    dain_interpolation=(
        filter_interpolation_extension.FilterInterpolationLayer_gpu_forward,
        {"image": IMAGE, "flow": FLOW, "filter": TAPS, "output": IMAGE},
    ),
)


def prepared(call, device):
    """The function with its other arguments bound, and its floating-point operands."""
    function, arguments = CALLS[call]
    operands = {name: torch.rand(shape, device=device) for name, shape in arguments.items() if type(shape) is tuple}
    return partial(function, **{name: arguments[name] for name in arguments.keys() - operands.keys()}), operands


def refusal(function, *arguments, **keywords):
    with pytest.raises((TypeError, ValueError), match=r"\w must .*, got ") as caught:
        function(*arguments, **keywords)
    return str(caught.value)


SPOILERS = {
    "a string": lambda tensor: "abc",
    "integers": torch.Tensor.int,
    "booleans": torch.Tensor.bool,
    "complex numbers": lambda tensor: tensor.to(torch.complex64),
    "no axis": torch.Tensor.sum,
    "nine more axes": lambda tensor: tensor[(None,) * 9],
}


@pytest.mark.parametrize("call", CALLS)
def test_an_operand_of_the_wrong_type_or_rank_is_refused(device, call):
    function, operands = prepared(call, device)
    function(**operands)
    for name, tensor in operands.items():
        for how, spoil in SPOILERS.items():
            if not (call == "dain_correlation" and name == "output" and "ax" in how):  # It is resized.
                assert refusal(function, **{**operands, name: spoil(tensor)}), (name, how)


@pytest.mark.parametrize("call", [call for call in CALLS if not call.startswith(("plain", "grid", "layer"))])
def test_an_operand_on_another_device_is_refused(device, call):
    function, operands = prepared(call, device)
    other = "meta" if device == "cpu" else "cpu"
    for name in list(operands)[1:]:
        assert other in refusal(function, **{**operands, name: operands[name].to(other)}), name


@pytest.mark.parametrize("call", OPERATORS)
def test_numpy_arrays_that_cannot_be_read_as_they_stand_are_refused(call):
    function, tensors = prepared(call, "cpu")
    operands = {name: tensor.numpy() for name, tensor in tensors.items()}
    for name, array in operands.items():
        for cause, spoilt in {
            "masked elements": np.ma.masked_greater(array, array.min()),
            "swapped byte order": array.astype(">f4"),
            "object": array.astype(object),
        }.items():
            assert cause in refusal(function, **{**operands, name: spoilt})
    unmasked = {name: np.ma.array(array) for name, array in operands.items()}
    np.testing.assert_array_equal(function(**unmasked), function(**operands))


MISTAKES = [
    ("bias_act", {"x": torch.ones(())}, "x must have an axis for b"),
    ("bias_act", {"clamp": math.nan}, "clamp must be at least 0, got nan"),
    ("bias_act", {"gain": np.complex64(1j)}, "gain must be a number"),
    ("upfirdn2d", {"up": 2**32 + 2}, "up must be between 1 and 65536"),
    ("upfirdn2d", {"padding": 2**64}, "padding must be between"),
    ("upfirdn2d", {"down": math.inf}, "down must be an integer"),
    ("upfirdn2d", {"padding": (0, 0, 0, -14)}, "height must be at least"),
    ("plain_upfirdn2d", {"padding": (0, 0, 0, -8)}, "height must be at least the filter's 2 taps, got -2"),
    ("plain_upfirdn2d", {"gain": "2"}, "gain must be a number"),
    ("plain_bias_act", {"clamp": "256"}, "clamp must be a number"),
    ("rosinality_upfirdn2d", {"pad": torch.tensor(2)}, "pad must be (before, after)"),
    ("filtered_lrelu", {"gain": math.inf}, "gain must be finite"),
    ("filtered_lrelu", {"slope": math.nan}, "slope must be finite"),
    ("fused", {"box_scale": math.nan}, "box_scale must be finite, got nan"),
    ("fused", {"offsets": torch.ones(2)}, "offsets must have shape"),
    ("correlation", {"max_displacement": 2**32 + 1}, "max_displacement must be between"),
    ("layer", {"query": torch.ones(1, 3, 8)}, "query must have shape [2, Q, 8], got [1, 3, 8]"),
    ("layer", {"input_flatten": torch.ones(2, 16, 7)}, "input_flatten must have shape [N, S, 8]"),
    ("layer", {"input_padding_mask": torch.ones(2, 4, 4).bool()}, "input_padding_mask must be bool of shape [2, 16]"),
    ("layer", {"input_padding_mask": torch.ones(2, 16)}, "input_padding_mask must be bool"),
    ("ragged", {"value": [torch.ones(2, 2, 4, 12), torch.ones(2, 2, 3, 4)]}, "levels must agree in N, M and D"),
]


@pytest.mark.parametrize(("call", "mistake", "message"), MISTAKES, ids=[f"{row[0]}: {row[2]}" for row in MISTAKES])
def test_a_mistake_is_named(device, call, mistake, message):
    function, operands = prepared(call, device)
    beside = {name: value.to(device) for name, value in mistake.items() if name in ("x", "offsets")}
    assert message in refusal(function, **{**operands, **mistake, **beside})


CORRUPT_SHAPES = [
    [[-3, -4], [2, 2]],
    [[3, 4], [2, 3]],
    [[3 + 2**32, 4], [2, 2]],
    [[3 + 2**62, 4], [2, 2]],
    [[3, 4, 1], [2, 2, 1]],
]
CORRUPT_STARTS = [[0, -12], [0, 13], [0, 12 + 2**32], [0, 2**63 - 1], [0], [0.0, 12.5]]


@pytest.mark.parametrize("call", ["attention", "fused", "extension", "extension_backward", "mmcv_backward"])
@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_a_corrupt_level_table_on_the_host_is_refused(device, call, form):
    function, operands = prepared(call, device)
    shapes, starts = [name for name, given in CALLS[call][1].items() if isinstance(given, list)]
    for name, tables, word in ((shapes, CORRUPT_SHAPES, "spatial_shapes"), (starts, CORRUPT_STARTS, "level_starts")):
        for table in tables:
            assert word in refusal(function, **operands, **{name: form(table)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"f": [1, math.nan]}, "f must be finite in float32, got nan"),
        ({"f": [1, None]}, "f must be finite in float32, got nan"),
        ({"f": [1, 1], "gain": math.inf}, "gain must be finite, got inf"),
    ],
)
def test_no_filter_is_made_of_what_is_not_finite(arguments, message):
    assert refusal(fatops.setup_filter, **arguments) == message


def test_a_filter_for_device_0_goes_to_the_first_gpu():
    if torch.cuda.is_available():
        assert fatops.setup_filter([1, 1], 0).device == torch.device("cuda:0")
    else:
        with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|accelerator|NVIDIA"):
            fatops.setup_filter([1, 1], 0)


@pytest.mark.parametrize("call", OPERATORS)
def test_an_empty_batch_gives_empty_results_and_zero_gradients(device, poisoned, call):
    function, operands = prepared(call, device)
    shape = function(**operands).shape
    batched = [name for name, tensor in operands.items() if tensor.ndim > 2 and len(tensor) == shape[0]]
    leaves = {name: (tensor[:0] if name in batched else tensor).requires_grad_() for name, tensor in operands.items()}
    result = function(**leaves)
    assert result.shape == (0, *shape[1:])
    result.sum().backward()
    for name in leaves:
        assert torch.equal(leaves[name].grad, torch.zeros_like(leaves[name])), name


@pytest.mark.parametrize("call", OPERATORS)
def test_autograds_zeros_that_have_no_memory_are_gradients_like_any_other(device, poisoned, call):
    function, operands = prepared(call, device)
    first = next(iter(operands.values())).requires_grad_()
    function(**operands).sgn().sum().backward()
    assert torch.equal(first.grad, torch.zeros_like(first))


def test_a_gradient_penalty_goes_through_an_l1_loss(device):
    def penalty_gradient(bias_act, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(bias_act(x, act="tanh").abs().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    x = torch.randn(IMAGE, device=device)
    assert_matches(penalty_gradient(fatops.bias_act, x), penalty_gradient(with_torch.bias_act, x.double().cpu()))


PLAIN_FORMS = {
    "bias_act": partial(with_torch.bias_act, act="lrelu"),
    "attention": lambda value, locations, weights: with_torch.ms_deform_attn(
        value, LEVELS, locations.nan_to_num(9, 9, 9), weights
    ),
    "flow_projection": dain_with_torch.flow_projection,
    "filter_interpolation": dain_with_torch.filter_interpolation,
    "correlation": partial(dain_with_torch.correlation, max_displacement=1),
}


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("bias_act", "x"),
        ("bias_act", "b"),
        ("attention", "locations"),
        ("flow_projection", "flow"),
        ("filter_interpolation", "flow"),
        ("correlation", "a"),
    ],
)
def test_what_is_not_finite_goes_where_the_formula_takes_it(device, poisoned, call, name, special):
    function, operands = prepared(call, device)
    operands[name].view(-1)[operands[name].numel() * 3 // 5] = special
    expected = PLAIN_FORMS[call](**{key: tensor.double().cpu() for key, tensor in operands.items()})
    assert_matches(function(**operands), expected)
