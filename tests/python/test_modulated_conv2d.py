import math
import random

import numpy as np
import pytest
import torch
from comparing import assert_matches, check_with_gradients, misaligned, with_gaps
from samples import sample_call, with_gradients

import fatops
from fatops._ops import modulation
from fatops.reference import with_torch

pytestmark = pytest.mark.usefixtures("poisoned", "without_tf32")

BLUR = torch.from_numpy(fatops.setup_filter([1, 3, 3, 1]))


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def distance(got, exact):
    return float((got.detach().double().cpu() - exact).norm() / exact.norm())


def exactly(operands):
    return {name: value.double().cpu() if torch.is_tensor(value) else value for name, value in operands.items()}


def layer(device, dtype, up=1, inputs=16, outputs=24, side=10):
    """The arguments of one of StyleGAN2's layers."""
    shapes = {
        "weight": (outputs, inputs, 3, 3),
        "styles": (3, inputs),
        "noise": (3, 1, side * up, side * up),
        "bias": (outputs,),
    }
    real = torch.promote_types(dtype, torch.float32)
    operands = {name: torch.randn(shape).to(device, real) for name, shape in shapes.items()}
    options = {"up": up, "padding": 1, "flip_weight": up == 1, "act": "lrelu", "clamp": 2.5}
    x = torch.randn(3, inputs, side, side).to(device, dtype)
    return {"x": x, **operands, "resample_filter": BLUR.to(device), **options}


def skip_without_convolutions(device, dtype):
    if device == "cpu" and dtype in (torch.float16, torch.bfloat16) and not hasattr(torch.library, "register_fake"):
        pytest.skip("this PyTorch has no 16-bit convolution on the CPU")


@pytest.mark.parametrize("up", [1, 2])
@pytest.mark.parametrize("records", [False, True])
def test_stylegan2_layers(device, dtype, up, records, launches):
    skip_without_convolutions(device, dtype)
    given = layer(device, dtype, up)
    given["styles"].requires_grad_(records)
    y = fatops.modulated_conv2d(**given)
    assert y.dtype == dtype
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert distance(y, with_torch.modulated_conv2d(**exactly(given)).detach()) < max(
        2 * torch.finfo(dtype).eps, 1e-6 if dtype == torch.float32 else 1e-14
    )
    if not records:
        assert launches == ["modulate_weight", "modulated_activation", "modulated_activation"]


@pytest.mark.parametrize(("inputs", "kernel"), [(1, (2, 3)), (4, (2, 1))])
def test_sizes_of_one_leave_no_doubt_about_the_layout(device, inputs, kernel):
    shapes = {"x": (3, inputs, 1, 1), "weight": (8, inputs, *kernel), "styles": (3, inputs)}
    operands = {name: torch.randn(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}

    def results(function):
        x, weight, styles = (tensor.detach().requires_grad_() for tensor in operands.values())
        y = function(x, weight, styles, padding=2, demodulate=False, flip_weight=False)
        (slopes,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return [y, slopes, *torch.autograd.grad(slopes.square().sum(), [weight, styles])]

    torch.testing.assert_close(results(fatops.modulated_conv2d), results(with_torch.modulated_conv2d))


def test_one_side_may_crop_more_than_the_image(device):
    given = {**layer(device, torch.float64, side=2), "noise": None}
    whole = fatops.modulated_conv2d(**{**given, "padding": 4})
    assert_matches(fatops.modulated_conv2d(**{**given, "padding": [4, -3, 4, 4]}), whole[..., :1])


@pytest.mark.parametrize("seed", range(30))
def test_random_problems(device, seed):
    pick = random.Random(seed)
    batch, inputs, outputs = pick.randint(1, 3), pick.choice([1, 3, 8]), pick.choice([1, 4, 7])
    kernel, up = (pick.randint(1, 3), pick.randint(1, 4)), pick.choice([1, 1, 2, 3])
    taps = pick.choice([None, torch.randn(4, 4), torch.randn(5), torch.randn(2, 3)])
    options = {
        "up": up,
        "padding": [pick.randint(-1, 3) for _ in range(4)],
        "demodulate": pick.random() < 0.7,
        "flip_weight": pick.random() < 0.5,
        "act": pick.choice(["linear", "lrelu", "lrelu", "swish"]),
        "alpha": pick.choice([None, 1.5]),
        "gain": pick.choice([None, 0.7, -2]),
        "clamp": pick.choice([None, 1.0]),
    }
    shapes = {
        "x": (batch, inputs, pick.randint(6, 9), pick.randint(6, 9)),
        "weight": (outputs, inputs, *kernel),
        "styles": (batch, inputs),
        "bias": (outputs,),
        "input_gain": (),
    }
    operands = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}

    def form(function):
        return lambda **given: function(
            **given, resample_filter=None if taps is None else taps.to(given["x"]), **options
        )

    ours, reference = form(fatops.modulated_conv2d), form(with_torch.modulated_conv2d)
    result = reference(**operands).shape
    noise = pick.choice([result, result[2:], (batch, 1, *result[2:]), (1, 1, 1, result[3]), ()])
    operands["noise"] = torch.randn(noise, dtype=torch.float64)
    moved = {name: tensor.to(device) for name, tensor in operands.items()}
    assert_matches(ours(**moved), reference(**operands))
    if inputs > 1:  # Demodulation leaves only the sign of a single style, whose gradient is then rounding error.
        check_with_gradients(ours, reference, moved, torch.rand_like)  # A bias's sum of both signs may nearly cancel.


@pytest.mark.parametrize("up", [1, 2])
def test_second_derivatives(device, up):
    given = layer(device, torch.float64, up, 4, 4, 5)
    names = ["x", "weight", "styles", "noise", "bias"]

    def penalty_gradients(function, given):
        leaves = [given[name].requires_grad_() for name in names]
        slopes = torch.autograd.grad(function(**given).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    expected = penalty_gradients(
        with_torch.modulated_conv2d, {**exactly(given), **{name: given[name].cpu().clone() for name in names}}
    )
    for name, got, truth in zip(names, penalty_gradients(fatops.modulated_conv2d, given), expected):
        assert distance(got, truth) < 1e-12, name


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize(
    ("of_weight", "of_styles", "demodulate"), [(1e6, 1e7, True), (1e-6, 1e5, True), (1e-4, 1e3, False)]
)
def test_fp16_overflows_only_where_the_result_does(device, records, of_weight, of_styles, demodulate):
    skip_without_convolutions(device, torch.float16)
    given = {**layer(device, torch.float16), "clamp": None, "demodulate": demodulate}
    given.update(x=given["x"] * 4000, weight=given["weight"] * of_weight, styles=given["styles"] * of_styles)
    given["weight"].requires_grad_(records)
    exact = with_torch.modulated_conv2d(**exactly(given)).detach()
    assert 1e4 < exact.abs().max() < 6e4
    assert distance(fatops.modulated_conv2d(**given), exact) < 2e-3


@pytest.mark.parametrize("records", [False, True])
def test_nan_stays_in_its_image(device, records):
    given = layer(device, torch.float32)
    given["styles"][0, 3] = given["noise"][1, 0, 4, 5] = math.nan
    given["noise"][2, 0, 0, 0] = math.inf
    given["x"].requires_grad_(records)
    y = fatops.modulated_conv2d(**given)
    assert y.isnan().flatten(1).sum(1).tolist() == [y[0].numel(), y.shape[1], 0]
    assert_matches(y, with_torch.modulated_conv2d(**exactly(given)).detach())


@pytest.mark.parametrize("zeroed", ["styles", "weight"])
@pytest.mark.parametrize("records", [False, True])
def test_zero_styles_or_weights_leave_noise_and_bias(device, zeroed, records):
    given = layer(device, torch.float32)
    given[zeroed].zero_().requires_grad_(records)
    assert_matches(fatops.modulated_conv2d(**given), with_torch.modulated_conv2d(**exactly(given)).detach())


@pytest.mark.parametrize("layout", [misaligned, with_gaps, channels_last])
def test_any_strides(device, layout):
    given = layer(device, torch.float32, 2)
    changed = {name: layout(given[name]) for name in ("x", "weight", "noise")}
    assert torch.equal(fatops.modulated_conv2d(**{**given, **changed}), fatops.modulated_conv2d(**given))


def test_an_empty_batch(device):
    given = layer(device, torch.float32, 2)
    given.update({name: given[name][:0] for name in ("x", "styles", "noise")})
    assert fatops.modulated_conv2d(**given).shape == (0, 24, 20, 20)


def test_autocast_sets_the_dtype(device):
    skip_without_convolutions(device, torch.bfloat16)
    given = layer(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = fatops.modulated_conv2d(**given)
    assert torch.equal(y, fatops.modulated_conv2d(**{**given, "x": given["x"].bfloat16()}))


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((3, 16, 10, 10), np.float32)}, TypeError, "x must be a PyTorch tensor, got ndarray"),
        ({"x": torch.zeros(16, 10, 10)}, ValueError, r"x must have shape \[N, I, H, W\].*\[16, 10, 10\]"),
        ({"x": torch.zeros(3, 16, 10, 10, dtype=torch.int32)}, ValueError, "x must be float16.*int32"),
        ({"weight": torch.zeros(24, 15, 3, 3)}, ValueError, r"weight must have shape \[O, 16, .*\[24, 15, 3, 3\]"),
        ({"weight": torch.zeros(24, 16, 3, 3).to_sparse()}, ValueError, "weight must be a dense tensor.*sparse_coo"),
        ({"weight": None}, TypeError, "weight must be a tensor, got NoneType"),
        ({"styles": torch.zeros(1, 16)}, ValueError, r"styles must have shape \[3, 16\], got \[1, 16\]"),
        ({"styles": torch.zeros(3, 16, device="meta")}, ValueError, "styles must be on cpu, like x, got meta"),
        ({"noise": torch.zeros(9, 10)}, ValueError, r"noise must broadcast .*\[3, 24, 10, 10\], got \[9, 10\]"),
        ({"bias": torch.zeros(16)}, ValueError, r"bias must have shape \[24\], got \[16\]"),
        ({"input_gain": torch.ones(2)}, ValueError, r"input_gain must have shape \[\], got \[2\]"),
        ({"up": 0}, ValueError, "up must be between 1 and 65536, got 0"),
        ({"padding": -4}, ValueError, r"x must be at least as large as the kernel.*got \[2, 2\]"),
        ({"act": "gelu"}, ValueError, "act must be one of .*gelu"),
        ({"clamp": -1}, ValueError, "clamp must be at least 0, got -1"),
    ],
)
def test_bad_input(records, change, error, message):
    given = layer("cpu", torch.float32)
    given["bias"].requires_grad_(records)
    with pytest.raises(error, match=message):
        fatops.modulated_conv2d(**{**given, **change})


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs PyTorch 2.4")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compilers_and_tracers(device):
    function, operands = sample_call("modulated_conv2d", lambda tensor: tensor.to(device))
    expected = with_gradients(function, operands)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, operands), expected, rtol=1e-4, atol=1e-4)
    if hasattr(torch.jit, "trace"):
        traced = torch.jit.trace(function, [operand.flip(0) for operand in operands])
        torch.testing.assert_close(traced(*operands), expected[0])


@pytest.mark.skipif(not hasattr(torch.library, "register_fake"), reason="needs PyTorch 2.4")
def test_meta_tensors_give_the_shape():
    assert fatops.modulated_conv2d(**layer("meta", torch.float32, 2)).shape == (3, 24, 20, 20)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_graph_holds_both_passes(device):
    function, operands = sample_call("modulated_conv2d", lambda tensor: tensor.to(device))
    with_gradients(function, operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(function, operands)
    operands[1].add_(0.5)
    graph.replay()
    torch.testing.assert_close(captured, with_gradients(function, operands), rtol=1e-4, atol=1e-4)


def pass_operands(device, dtype, shape, with_rgb):
    batch, channels, height, width = shape
    real = torch.promote_types(dtype, torch.float32)
    shapes = {
        "scale": (batch, channels),
        "noise": (batch, 1, height, width),
        "noise_strength": (),
        "bias": (channels,),
        "next_scale": (batch, channels),
    }
    if with_rgb:
        shapes.update(
            weight=(with_rgb, channels),
            styles=(batch, channels),
            rgb_bias=(with_rgb,),
            base=(batch, with_rgb, height, width),
        )
    return {name: torch.randn(own).to(device, real) for name, own in shapes.items()}


def by_formula(x, scale, noise, noise_strength, bias, next_scale, weight=None, styles=None, rgb_bias=None, base=None):
    v = with_torch.bias_act(x * scale[:, :, None, None] + noise * noise_strength, bias, act="lrelu", clamp=2)
    if weight is None:
        return v * next_scale[:, :, None, None], None
    colours = torch.einsum("nchw,nc,jc->njhw", v, styles, weight) + rgb_bias[:, None, None]
    return v * next_scale[:, :, None, None], colours.clamp(-9, 9) + base


def by_step(x, scale, weight=None, styles=None, rgb_bias=None, base=None, **others):
    to_rgb = None if weight is None else modulation.ToRgb(weight, styles, rgb_bias, 9, base)
    return modulation.activate(x, scale, activation=modulation.Activation("lrelu", clamp=2), to_rgb=to_rgb, **others)


@pytest.mark.parametrize("colours", [0, 1, 3, 4])
@pytest.mark.parametrize("shape", [(2, 8, 19, 23), (3, 32, 16, 16), (2, 72, 5, 7), (1, 520, 4, 4), (2, 5, 3, 4)])
def test_the_pass_between_convolutions(device, dtype, shape, colours):
    x, given = channels_last(torch.randn(shape).to(device, dtype)), pass_operands(device, dtype, shape, colours)
    (y, rgb), (exact_y, exact_rgb) = by_step(x, **given), by_formula(**exactly({"x": x, **given}))
    assert_matches(y, exact_y)
    if colours:
        assert_matches(rgb, exact_rgb)
        assert torch.equal(by_step(x, **given, only_rgb=True)[1], rgb)


@pytest.mark.parametrize("colours", [0, 1, 3, 4])
@pytest.mark.parametrize("shape", [(2, 8, 39, 33), (2, 264, 5, 7), (3, 37, 9, 4)])
def test_its_gradients(device, dtype, shape, colours, launches):
    if colours == 4 and dtype != torch.float64:
        pytest.skip("four colours take PyTorch's functions, which round after each")
    given = {"x": channels_last(torch.randn(shape).to(device, dtype)), **pass_operands(device, dtype, shape, colours)}
    grads = [torch.randn(shape).to(dtype), torch.randn(shape[0], colours, *shape[2:])][: 2 if colours else 1]

    def gradients(function, operands):
        operands = {name: tensor.detach().requires_grad_() for name, tensor in operands.items()}
        results = function(**operands)[: len(grads)]
        return torch.autograd.grad(
            results, list(operands.values()), [grad.to(own) for grad, own in zip(grads, results)]
        )

    for name, got, expected in zip(given, gradients(by_step, given), gradients(by_formula, exactly(given))):
        if name == "noise_strength":  # One sum, in which nearly everything cancels.
            assert abs(float(got) - float(expected)) < 1e-5 * math.sqrt(given["x"].numel())
        else:
            assert_matches(got, expected, name)
    assert ("modulated_activation_backward" in launches) == (colours < 4)


@pytest.mark.parametrize("taps", ["usual", "random", "no corner"])
@pytest.mark.parametrize(
    ("shape", "padding"),
    [((2, 32, 33, 33), (1, 1, 1, 1)), ((1, 24, 70, 9), (3, 0, -1, 5)), ((2, 3, 6, 7), (2, 1, 2, 1))],
)
def test_the_pass_with_a_blur(device, dtype, shape, padding, taps):
    f = {"usual": BLUR, "random": torch.randn(4, 4) / 8, "no corner": BLUR * (torch.arange(4) < 3)}[taps]
    x = channels_last(torch.randn(shape).to(device, dtype))
    blurred = with_torch.upfirdn2d(x.double().cpu(), f.double(), padding=padding, gain=4)
    given = pass_operands(device, dtype, blurred.shape, 0)
    y = by_step(x, **given, blur=modulation.Blur(f.to(device), padding, 4))[0]
    assert_matches(y, by_formula(blurred, **exactly(given))[0])


@pytest.mark.parametrize("shape", [(2, 70, 9, 14), (3, 5, 13, 11), (1, 130, 16, 16)])
def test_scaling_turns_planes_to_channels_last(device, dtype, shape):
    x, scale = torch.randn(shape).to(device, dtype), torch.randn(shape[:2]).to(device)
    y = modulation.activate(x, scale)[0]
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_matches(y, (x.double() * scale[:, :, None, None]).cpu())
