import math
import random

import numpy as np
import pytest
import torch
from comparing import check_with_gradients, misaligned, with_gaps

import fatops
from fatops._ops import modulation
from fatops.reference import with_torch

pytestmark = pytest.mark.usefixtures("poisoned")


def lowpass(factor, radial=False):
    """A windowed ideal filter of 6 taps for each phase, as StyleGAN3 has them."""
    taps = 6 * factor
    position = (np.arange(taps) - (taps - 1) / 2) / factor
    window = np.kaiser(taps, 3)
    if radial:
        radius = np.pi * 0.8 * np.hypot(*np.meshgrid(position, position))
        angles = np.linspace(0, np.pi, 64, endpoint=False)
        f = np.cos(angles - radius[..., None] * np.sin(angles)).mean(-1) / radius * np.outer(window, window)
    else:
        f = np.sinc(0.8 * position) * window
    return torch.from_numpy(f / f.sum()).float()


def both_forms(fu, fd, *options):
    def form(function):
        def apply(x, b=None):
            return function(x, *(None if f is None else f.to(x.device, torch.float64) for f in (fu, fd)), b, *options)

        return apply

    return form(fatops.filtered_lrelu), form(with_torch.filtered_lrelu)


def results(function, x, b, grad=None):
    x, b = x.detach().requires_grad_(), b.detach().requires_grad_()
    y = function(x, b)
    grad = torch.randn(y.shape).bfloat16() if grad is None else grad
    return [y.detach(), *torch.autograd.grad(y, [x, b], grad.to(y))], grad


def distance(got, exact):
    return float((got.double().cpu() - exact).norm() / exact.norm())


LAYERS = {
    "t_up2": (2, False, (9, 8, 9, 8)),
    "t_up4": (4, False, (-6, -9, -6, -9)),
    "t_last": (2, False, (-11, -12, -11, -12)),
    "r_up2": (2, True, (11, 10, 11, 10)),
    "r_up4": (4, True, (-2, -5, -2, -5)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("shape", [(2, 3, 38, 38), (1, 2, 87, 131)])
def test_stylegan3_layers_in_double_precision(device, layer, shape):
    up, radial, padding = LAYERS[layer]
    forms = both_forms(lowpass(up), lowpass(2, radial), up, 2, padding, math.sqrt(2), 0.2, 1.5)
    operands = {"x": torch.randn(shape), "b": torch.randn(shape[1])}
    check_with_gradients(*forms, {name: value.to(device, torch.float64) for name, value in operands.items()})


@pytest.mark.parametrize("layer", LAYERS)
def test_stylegan3_layers_in_single_precision(device, layer):
    up, radial, padding = LAYERS[layer]
    forms = both_forms(lowpass(up), lowpass(2, radial), up, 2, padding, math.sqrt(2), 0.2, 1.5)
    check_with_gradients(*forms, {"x": torch.randn(1, 2, 38, 54).to(device), "b": torch.randn(2).to(device)})


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("filters", ["lowpass", "random"])
def test_16_bits_err_at_most_twice_as_much_as_the_plain_form(device, layer, dtype, filters, record_property):
    if device == "cpu" and not hasattr(torch, "compile"):
        pytest.skip("this PyTorch has no 16-bit plain form on the CPU")
    up, radial, padding = LAYERS[layer]
    fu, fd = lowpass(up), lowpass(2, radial)
    if filters == "random":
        fu, fd = torch.randn_like(fu) / (2 * up), torch.randn_like(fd) / 4
    ours, plain = both_forms(fu, fd, up, 2, padding, math.sqrt(2), 0.2, 2)
    shape = (2, 8, 150, 150) if device == "cuda" else (1, 2, 38, 38)
    x, b = torch.randn(shape).to(device, dtype), torch.randn(shape[1]).to(device, dtype)
    exact, grad = results(plain, x.double(), b.double())
    for name, *found in zip(["y", "dx"], exact, results(ours, x, b, grad)[0], results(plain, x, b, grad)[0]):
        error, plain_error = (distance(result, found[0].cpu()) for result in found[1:])
        record_property(name, f"{error:.2e} against {plain_error:.2e}")
        assert error <= 2 * plain_error, name


@pytest.mark.parametrize("seed", range(24))
def test_random_parameters(device, seed):
    pick = random.Random(seed)
    fu, fd = (
        pick.choice([None, torch.randn(pick.randint(1, 13)), torch.randn(pick.randint(1, 7), pick.randint(1, 7))])
        for _ in range(2)
    )
    options = (pick.randint(1, 5), pick.randint(1, 5), [pick.randint(-3, 9) for _ in range(4)], pick.uniform(0.1, 3))
    forms = both_forms(fu, fd, *options, pick.choice([0, 0.2, 3]), pick.choice([None, 0.7]), pick.random() < 0.5)
    x, b = torch.randn(2, 2, pick.randint(32, 90), pick.randint(32, 90)), torch.randn(2)
    check_with_gradients(*forms, {"x": x.to(device, torch.float64), "b": b.to(device, torch.float64)})


@pytest.mark.parametrize(
    "layout", [misaligned, with_gaps, lambda x: x.contiguous(memory_format=torch.channels_last)], ids=range(3)
)
def test_strides_change_nothing(device, dtype, layout):
    ours, _ = both_forms(lowpass(2), lowpass(2), 2, 2, [9, 8, 9, 8])
    x, b = torch.randn(2, 3, 18, 22).to(device, dtype), torch.randn(3).to(device)
    expected, grad = results(ours, x, b)
    got, _ = results(ours, layout(x), with_gaps(b), layout(grad.to(device, dtype)))
    assert all(torch.equal(*pair) for pair in zip(got, expected))
    assert got[0].is_contiguous(memory_format=torch.channels_last) == (layout(x).stride(1) == 1)


def test_no_filters_is_a_leaky_relu(device, dtype):
    x, b = torch.randn(2, 3, 8, 9).to(device, dtype), torch.randn(3).to(device, dtype)
    check_with_gradients(*both_forms(None, None, 1, 1, 0, 1, 1, 0.75), {"x": x, "b": b})


def test_the_bias_is_not_added_to_the_padding(device):
    y = fatops.filtered_lrelu(
        torch.ones(1, 1, 1, 1, device=device), b=torch.ones(1, device=device), padding=[1, 0], gain=1
    )
    assert y.flatten().tolist() == [0, 2, 0]


def test_higher_orders(device):
    x = torch.randn(1, 2, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    b = torch.randn(2, dtype=torch.float64, device=device, requires_grad=True)
    ours, _ = both_forms(torch.randn(4), torch.randn(3, 2), 2, 3, [1, 0, -1, 2], 1.5, 0.2, 4)

    def gradients(x, b):
        return torch.autograd.grad(ours(x, b).pow(3).sum(), [x, b], create_graph=True)

    assert torch.autograd.gradgradcheck(lambda x, b: ours(x, b).square(), [x, b])
    assert torch.autograd.gradgradcheck(gradients, [x, b])


def test_backward_keeps_two_bits_for_each_sample(device, dtype):
    x = torch.randn(1, 2, 125, 126).to(device, dtype).requires_grad_()
    f, kept = lowpass(2).to(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        fatops.filtered_lrelu(x, f, f, up=2, down=2, padding=[8, 7, 9, 8])
    assert sorted(tensor.numel() * tensor.element_size() for tensor in kept) == [48, 48, 2 * 256 * 256 // 4]


def test_nan_passes_through_the_clamp(device, dtype):
    x = torch.randn(1, 2, 80, 80).to(device, dtype)
    x[0, 1, 40, 40] = math.nan
    f = lowpass(2).to(device)
    y = fatops.filtered_lrelu(x, f, f, None, 2, 2, [9, 8, 9, 8], clamp=1)
    assert y[0, 1, 34:45, 34:45].isnan().all()
    y[0, 1, 8:72, 8:72] = 0
    assert not y.isnan().any()


def test_numpy_arrays():
    x, f = torch.randn(1, 2, 12, 12), lowpass(2)
    y = fatops.filtered_lrelu(x.numpy(), f.numpy(), f.numpy(), None, np.int64(2), 2, np.array([9, 8, 9, 8]))
    assert np.array_equal(y, fatops.filtered_lrelu(x, f, f.numpy(), None, 2, 2, [9, 8, 9, 8]).numpy())


@pytest.mark.skipif(not hasattr(torch.library, "opcheck"), reason="needs PyTorch 2.4")
def test_compiles_whole(device, dtype):
    f = lowpass(2).to(device)

    def layer(x, b):
        return fatops.filtered_lrelu(x, f, f, b, 2, 2, [9, 8, 9, 8], clamp=1)

    x, b = torch.randn(2, 3, 18, 22).to(device, dtype), torch.randn(3).to(device, dtype)
    expected, grad = results(layer, x, b)
    torch.compiler.reset()
    got, _ = results(torch.compile(layer, fullgraph=True, backend="aot_eager"), x, b, grad)
    assert all(torch.equal(*pair) for pair in zip(got, expected))


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8), (2, 3, 0, 8)])
def test_empty(device, dtype, shape):
    ours, _ = both_forms(lowpass(2), lowpass(2), 2, 2, 12)
    (y, grad_x, grad_b), _ = results(ours, torch.zeros(shape).to(device, dtype), torch.ones(shape[1]).to(device, dtype))
    assert (y.shape, grad_x.shape) == ((*shape[:2], shape[2] + 1, 9), shape)
    assert (y == 0).all()
    assert grad_b.tolist() == [0] * shape[1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(3, 8, 8)}, ValueError, r"x must have shape \[N, C, H, W\], got \[3, 8, 8\]"),
        ({"fu": torch.ones(2, 2, 2)}, ValueError, r"fu must have shape \[taps\] or \[height, width\]"),
        ({"fd": [1, 3, 3, 1]}, TypeError, "fd must be a PyTorch array like the first argument, got list"),
        ({"fd": torch.ones(9)}, ValueError, "must be at least the down filter's 9 taps, got 8"),
        ({"b": torch.ones(2)}, ValueError, r"b must have shape \[3\], the number of channels of x, got \[2\]"),
        ({"up": [2, 2]}, TypeError, r"up must be an integer, got \[2, 2\]"),
        ({"down": 0}, ValueError, "down must be between 1 and 65536, got 0"),
        ({"gain": 0}, ValueError, "gain must be finite and above 0, got 0"),
        ({"slope": -1}, ValueError, "slope must be finite and at least 0, got -1"),
        ({"clamp": -1}, ValueError, "clamp must be at least 0, got -1"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fatops.filtered_lrelu(**{"x": torch.zeros(1, 3, 8, 8), **change})


def scaled_forms(device, dtype, layer, shape, channels):
    """Channels-last `x`, fatops' form of a layer between two scales, and its reference in any dtype."""
    up, radial, padding = LAYERS[layer]
    fu, fd, options = lowpass(up).to(device), lowpass(2, radial).to(device), (up, 2, padding, math.sqrt(2), 0.2, 2)
    b, before, after = (torch.randn(size, device=device) for size in (channels, *[(shape[0], channels)] * 2))

    def reference(x):
        scaled = x[:, :channels] * before.to(x)[:, :, None, None]
        return (
            with_torch.filtered_lrelu(scaled, fu.to(x.device), fd.to(x.device), b.to(x), *options)
            * after.to(x)[:, :, None, None]
        )

    x = torch.randn(shape).to(device, dtype).contiguous(memory_format=torch.channels_last)
    return x, lambda x: modulation.filter_scaled(x, before, after, fu, fd, b, *options), reference


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("shape", "channels"), [((2, 32, 38, 70), 19), ((1, 8, 61, 39), 8), ((2, 6, 30, 30), 5)])
def test_scales_and_spare_channels(device, dtype, layer, shape, channels):
    x, ours, reference = scaled_forms(device, dtype, layer, shape, channels)
    x[:, channels:] = math.nan
    y = ours(x)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert not y[:, channels:].any()
    assert distance(y[:, :channels], reference(x.double()).cpu()) < max(2 * torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("layer", ["t_up4", "r_up2"])
def test_with_scales_what_is_not_finite_reaches_only_its_own_results(device, layer):
    x, ours, reference = scaled_forms(device, torch.float16, layer, (2, 16, 40, 60), 11)
    x[0, 3, 20, 30], x[1, 10, 5, 50], x[1, 0, 30, 9] = math.inf, math.nan, 65504
    y, exact = ours(x), reference(x.double().cpu())
    assert not y[:, 11:].any()
    assert torch.equal(y[:, :11].isnan().cpu(), exact.isnan())
    assert distance(y[:, :11].nan_to_num(), exact.nan_to_num()) < 5e-3


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("channels", [6, 24])
def test_channels_last_gives_the_bits_of_planes(device, layer, channels):
    up, radial, padding = LAYERS[layer]
    ours = both_forms(lowpass(up), lowpass(2, radial), up, 2, padding, math.sqrt(2), 0.2, 2)[0]
    x, b = torch.randn(2, channels, 70, 110).to(device, torch.float16), torch.randn(channels).to(device, torch.float16)
    interleaved = x.contiguous(memory_format=torch.channels_last)
    expected, grad = results(ours, x, b)
    assert torch.equal(ours(interleaved, b), expected[0])
    found = results(ours, interleaved, b, grad.contiguous(memory_format=torch.channels_last))[0]
    assert all(map(torch.equal, found, expected))
