"""fatops.deform_conv2d against plain PyTorch."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from comparing import misaligned, with_gaps
from flows import part_of_a_concatenation, with_threads
from samples import with_gradients
from torch.nn import functional

import fatops
from fatops.bench.workload import allowing_tf32
from fatops.reference import deform_conv_with_numpy
from fatops.reference import deform_conv_with_torch as reference

pytestmark = pytest.mark.usefixtures("poisoned")

TF32_EPS = 2.0**-10


def operands(
    device="cpu", dtype=torch.float32, shape=(2, 16, 7, 9), outputs=6, groups=(1, 1), kernel=(3, 3), **options
):
    """`groups` are those of the weight and of the offsets."""
    given = {"input": torch.randn(shape), "weight": torch.randn(outputs, shape[1] // groups[0], *kernel)}
    size = functional.conv2d(torch.zeros(1, 1, *shape[2:]), torch.zeros(1, 1, *kernel), **options).shape[2:]
    samples = groups[1] * kernel[0] * kernel[1]
    given["offset"] = 2 * torch.randn(shape[0], 2 * samples, *size)
    given["mask"] = torch.rand(shape[0], samples, *size)
    given["bias"] = torch.randn(outputs)
    return {name: tensor.to(device, dtype) for name, tensor in given.items()}


def results_of(module, given, grad, **options):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in given.items()}
    output = module.deform_conv2d(**leaves, **options)
    grad = grad(output) if callable(grad) else grad
    return {
        "output": output.detach(),
        **dict(zip(given, torch.autograd.grad(output, list(leaves.values()), grad))),
    }, grad


def check(given, make_grad=torch.randn_like, eps=0.0, **options):
    """Samples are rounded to the input's dtype before they are multiplied, so every result has errors of that size."""
    got, grad = results_of(fatops, given, make_grad, **options)
    exact = {name: tensor.double().cpu() for name, tensor in given.items()}
    exact["weight"] = given["weight"].to(given["input"].dtype).double().cpu()
    for name, expected in results_of(reference, exact, grad.double().cpu(), **options)[0].items():
        assert got[name].dtype == given.get(name, given["input"]).dtype, name
        own = max(eps, *(torch.finfo(tensor.dtype).eps for tensor in (given["input"], got[name])))
        limit = max(1.5 * own, 1e-13 if own < 1e-10 else 3e-6) * float(expected.nan_to_num(0, 0, 0).abs().max())
        actual = got[name].double().cpu()
        torch.testing.assert_close(actual, expected, rtol=0, atol=limit, equal_nan=True, msg=f"{name}: {{}}".format)
    return got


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


@pytest.mark.parametrize(
    ("channels", "outputs", "groups"),
    [(64, 64, (1, 1)), (128, 260, (1, 1)), (32, 24, (1, 4)), (36, 30, (2, 3)), (3, 10, (1, 1)), (6, 6, (6, 2))],
)
def test_layers(device, dtype, channels, outputs, groups):
    check(operands(device, dtype, (2, channels, 7, 19), outputs, groups, padding=1), padding=1)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "offset_groups"), [(40, 1), (264, 1), (264, 4)])
def test_more_tiles_than_a_gpu_runs_at_once(device, dtype, outputs, offset_groups):
    given = operands(device, dtype, (2, 64, 90, 101), outputs, (1, offset_groups), padding=1)
    with allowing_tf32(torch.backends.cudnn, True):
        output = fatops.deform_conv2d(**given, padding=1)
    expected = fatops.deform_conv2d(**{name: tensor.cpu().float() for name, tensor in given.items()}, padding=1)
    torch.testing.assert_close(output.cpu().float(), expected, rtol=0, atol=1.5 * TF32_EPS * expected.abs().max())


@pytest.mark.parametrize("seed", range(16))
def test_random_problems(device, seed):
    draw = random.Random(seed)
    groups = draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2, 4])
    kernel = draw.choice([(3, 3), (1, 1), (2, 3), (5, 4)])
    ranges = {"stride": 1, "padding": 0, "dilation": 1}
    options = {name: (draw.randint(least, 2), draw.randint(least, 3)) for name, least in ranges.items()}
    size = [gap * (side - 1) + draw.randint(1, 14) for gap, side in zip(options["dilation"], kernel)]
    shape = (draw.randint(1, 3), groups[0] * groups[1] * draw.choice([1, 3, 8, 20]), *size)
    dtype = draw.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    given = operands(device, dtype, shape, groups[0] * draw.choice([1, 5, 70]), groups, kernel, **options)
    kept = ["input", "offset", "weight", *(name for name in ("bias", "mask") if draw.random() < 0.7)]
    check({name: draw.choice([channels_last, torch.clone])(given[name]) for name in kept}, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_reference_takes_16_bit_offsets_of_any_size(device, dtype):
    if device == "cpu" and dtype == torch.float16 and not hasattr(torch.library, "register_fake"):
        pytest.skip("this PyTorch lacks fp16 arithmetic on the CPU")
    given = operands(device, dtype, padding=1)
    given["offset"][0, 0, 0, :3] = torch.tensor([math.inf, math.nan, 60000])
    expected = fatops.deform_conv2d(**given, padding=1).float()
    actual = reference.deform_conv2d(**given, padding=1).float()
    assert (actual - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


def test_with_no_offsets_it_is_a_convolution(device):
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    x, weight, offset, _, bias = operands(device, torch.float64, groups=(2, 4), kernel=(3, 2), **options).values()
    expected = functional.conv2d(x, weight, bias, groups=2, **options)
    torch.testing.assert_close(fatops.deform_conv2d(x, 0 * offset, weight, bias, **options), expected)


def test_worked_values(device):
    """One pixel of a 2 x 2 image reads at each (y, x): the value, and its slopes along y and x."""
    cases = {
        (0.5, 0.25): (3, 3.5, 2),
        (0, 0): (1, 3, 1),  # At a whole position, the slope is towards the next pixel.
        (1, 1): (7, -7, -7),
        (-0.5, 0): (0.5, 1, 0.5),
        (-1, 0): (0, 0, 0),  # Exactly -1 is outside.
        (0, 2): (0, 0, 0),
        (math.nan, 0): (0, 0, 0),
        (0, -math.inf): (0, 0, 0),
        (3e38, 0): (0, 0, 0),
    }
    image = torch.tensor([[1.0, 2], [4, 7]], device=device).expand(len(cases), 8, 2, 2)
    offset = torch.tensor(list(cases), device=device)[..., None, None].requires_grad_()
    output = fatops.deform_conv2d(image, offset, torch.full((1, 8, 1, 1), 1 / 8, device=device), stride=2)
    (slopes,) = torch.autograd.grad(output.sum(), offset)
    assert torch.cat([output, slopes], 1).flatten(1).tolist() == [list(row) for row in cases.values()]


def test_gradients_are_the_true_ones(device):
    given = operands(device, torch.float64, (1, 4, 4, 3), 2, (2, 2), (2, 2))

    def function(*tensors):
        return fatops.deform_conv2d(**dict(zip(given, tensors)))

    assert torch.autograd.gradcheck(function, [leaf.requires_grad_() for leaf in given.values()], nondet_tol=1e-12)


@pytest.mark.parametrize("name", ["input", "offset", "weight", "bias", "mask"])
def test_one_gradient_alone(device, deterministic, name):
    given = operands(device)
    expected, grad = results_of(fatops, given, torch.randn_like)
    given[name].requires_grad_()
    assert torch.equal(torch.autograd.grad(fatops.deform_conv2d(**given), given[name], grad)[0], expected[name])


@pytest.mark.parametrize("name", ["input", "offset", "weight", "bias", "mask"])
def test_any_strides_and_mixed_dtypes(device, name):
    given = operands(device)
    for layout in (misaligned, with_gaps, channels_last, torch.Tensor.half, torch.Tensor.double):
        check({**given, name: layout(given[name])}, part_of_a_concatenation)


def test_results_keep_their_operands_memory_format(device, dtype):
    given = {name: channels_last(tensor) for name, tensor in operands(device, dtype, outputs=8).items()}
    for name, result in check(given).items():
        assert result.stride() == channels_last(result).stride(), name


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["input", "weight", "offset"])
def test_nan_and_infinity_reach_only_what_depends_on_them(device, dtype, name, special):
    given = operands(device, dtype, (1, 12, 9, 11), 4, (1, 1), padding=1)
    given[name][0, 1, 0, 0] = special
    got, _ = results_of(fatops, given, torch.ones_like, padding=1)
    exact = {key: tensor.double().cpu() for key, tensor in given.items()}
    expected, _ = results_of(reference, exact, torch.ones_like, padding=1)
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(got["output"]).cpu(), kind(expected["output"]))
    for key in given:
        assert torch.equal(got[key].isfinite().cpu(), expected[key].isfinite()), key


def test_autocast_leaves_the_offsets_their_precision(device):
    given = operands(device)
    with torch.autocast(device, torch.bfloat16):
        output = fatops.deform_conv2d(**given)
    assert torch.equal(output, fatops.deform_conv2d(**{**given, "input": given["input"].bfloat16()}))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_tf32_follows_the_switch_of_convolutions(device):
    given = operands(device, shape=(2, 64, 20, 30), outputs=64)
    with allowing_tf32(torch.backends.cuda.matmul, True):
        strict = check(given)["output"]
    with allowing_tf32(torch.backends.cudnn, True):
        rounded = check(given, eps=TF32_EPS)["output"]
    has_tf32 = torch.cuda.get_device_capability() >= (8, 0)  # An older image reaches it through cuBLAS.
    assert torch.equal(strict, rounded) != has_tf32


def test_bits_repeat_and_ignore_the_thread_count(device, deterministic):
    given = operands(device, shape=(3, 40, 19, 21), groups=(1, 2))
    first, second = (with_threads(n, lambda: results_of(fatops, given, torch.ones_like)[0]) for n in (1, 3))
    assert all(map(torch.equal, first.values(), second.values()))
    check(given)


def test_the_forward_workspace_grows_by_one_copy_of_the_input(device, allocations):
    def spare_bytes(batch):
        given = operands(device, shape=(batch, 16, 64, 64))
        del allocations[:]
        output = fatops.deform_conv2d(**given)
        return sum(allocations) - 4 * (output.numel() + given["input"].numel())

    partial_sums = 0 if device == "cpu" else 36 << 20
    assert spare_bytes(4 if device == "cpu" else 400) <= spare_bytes(1) + partial_sums


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("groups", [1, 2, 16])
def test_the_weights_gradient_over_millions_of_pixels_is_not_too_small(device, dtype, groups):
    """Tensor cores round their sums toward zero. The values have few bits, so nothing else rounds."""
    x, grad = (torch.randint(1, 64, (3, 16, 999, 1001), device=device).to(dtype) / 64 for _ in range(2))
    weight = torch.ones(16, 16 // groups, 1, 1, device=device, requires_grad=True)
    (got,) = torch.autograd.grad(fatops.deform_conv2d(x, torch.zeros_like(x[:, :2]), weight), weight, grad)
    (expected,) = torch.autograd.grad(
        functional.conv2d(x.double(), weight.double(), groups=groups), weight, grad.double()
    )
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=0)


def test_an_empty_batch(device):
    given = operands(device, shape=(0, 16, 5, 5))
    results = with_gradients(lambda *tensors: fatops.deform_conv2d(**dict(zip(given, tensors))), given.values())
    assert results[0].shape == (0, 6, 3, 3)
    assert not any(result.any() for result in results)


def test_numpy():
    x, weight, offset, *_ = (tensor.numpy() for tensor in operands(padding=1).values())
    forms = (functools.partial(module.deform_conv2d, padding=1) for module in (fatops, deform_conv_with_numpy))
    np.testing.assert_allclose(*(form(x, offset, weight) for form in forms), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.zeros(16, 7, 9)}, ValueError, r"input must have shape \[N, C, H, W\], got \[16, 7, 9\]"),
        ({"input": torch.zeros(2, 16, 2, 9)}, ValueError, r"input must be between 3 and \d+ pixels high"),
        ({"weight": torch.zeros(6, 5, 3, 3)}, ValueError, r"weight must .* for the 16 channels .* \[6, 5, 3, 3\]"),
        ({"weight": torch.zeros(6, 4, 3, 3)}, ValueError, "weight must have output channels that its 4 groups divide"),
        ({"weight": torch.zeros(6, 16, 0, 3)}, ValueError, "weight must have no empty axis"),
        ({"offset": torch.zeros(2, 54, 5, 7)}, ValueError, "offset must have 18 channels for each offset group"),
        ({"offset": torch.zeros(2, 18, 7, 9)}, ValueError, r"offset must have shape \[2, 18, 5, 7\], got \[2, 18, 7"),
        ({"mask": torch.zeros(2, 18, 5, 7)}, ValueError, r"mask must have shape \[2, 9, 5, 7\]"),
        ({"bias": torch.zeros(5)}, ValueError, r"bias must have shape \[6\], got \[5\]"),
        ({"mask": np.zeros((2, 9, 5, 7))}, TypeError, "mask must be a PyTorch array"),
        ({"stride": 0}, ValueError, "stride must be between 1 and"),
        ({"padding": (1, 2, 3)}, ValueError, "padding must be an integer or 2 of them"),
        ({"dilation": 1.5}, TypeError, "dilation must be an integer, got 1.5"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        fatops.deform_conv2d(**{**operands(), **changes})
