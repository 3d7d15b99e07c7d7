import math
import random

import numpy as np
import pytest
import torch
from comparing import check_with_gradients, misaligned, with_gaps

import fatops
from fatops.reference import with_torch

pytestmark = pytest.mark.usefixtures("poisoned")


def check(x, f, up=(1, 1), down=(1, 1), padding=(0, 0, 0, 0), flip_filter=False, gain=1.5):
    options = (up, down, padding, flip_filter, gain)
    return check_with_gradients(
        lambda x: fatops.upfirdn2d(x, None if f is None else f.to(x.device), *options),
        lambda x: with_torch.upfirdn2d(x, None if f is None else f.double(), *options),
        {"x": x},
    )


def test_worked_example(device):
    x, f = torch.tensor([[[[1.0, 2, 3]]]], device=device), torch.tensor([[1.0, 10]], device=device)
    assert fatops.upfirdn2d(x, f, [2, 1], 1, [1, 0, 0, 0]).flatten().tolist() == [1, 10, 2, 20, 3, 30]
    assert fatops.upfirdn2d(x, f, [2, 1], 1, [1, 0, 0, 0], True).flatten().tolist() == [10, 1, 20, 2, 30, 3]


@pytest.mark.parametrize("taps", [(4, 4), (4,), (12,)])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize(
    ("shape", "padding"),
    [((2, 4, 32, 64), (2, 1, 2, 1)), ((1, 3, 45, 301), (1, 2, 5, 0)), ((3, 1, 37, 33), (-3, 21, 20, -2))],
)
def test_the_filters_and_factors_of_networks(device, dtype, taps, up, down, shape, padding):
    check(torch.randn(shape).to(device, dtype), torch.randn(taps), (up, up), (down, down), padding)


@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize(("channels", "padding"), [(8, (2, 1, 2, 1)), (12, (1, 3, -1, 4)), (3, (1, 1, 1, 1))])
def test_channels_last_stays_so(device, dtype, up, down, channels, padding):
    x = torch.randn(2, channels, 23, 19).to(device, dtype).contiguous(memory_format=torch.channels_last)
    y = check(x, torch.randn(4, 4), (up, up), (down, down), padding)
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("seed", range(24))
def test_random_parameters(device, seed):
    pick = random.Random(seed)
    f = pick.choice([None, torch.randn(pick.randint(1, 9)), torch.randn(pick.randint(1, 7), pick.randint(1, 7))])
    up, down = ([pick.randint(1, 5) for _ in range(2)] for _ in range(2))
    x = torch.randn(2, 2, pick.randint(15, 80), pick.randint(15, 80))
    dtype = pick.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    check(x.to(device, dtype), f, up, down, [pick.randint(-3, 9) for _ in range(4)], pick.random() < 0.5)


@pytest.mark.parametrize("layout", [misaligned, with_gaps, lambda x: x[:1].expand(x.shape)])
def test_any_strides(device, dtype, layout):
    check(layout(torch.randn(2, 3, 17, 21).to(device, dtype)), torch.randn(4, 4).t(), padding=(2, 2, 2, 2))


@pytest.mark.parametrize("taps", [(4, 4), (12,), (3, 3)])
def test_nan_reaches_only_the_filters_support(device, taps):
    x = torch.randn(2, 2, 24, 25, device=device)
    x[0, 1, 7, 24] = x[1, 0, 0, 0] = math.nan
    y = fatops.upfirdn2d(x, torch.rand(taps, device=device), padding=3)
    reached = with_torch.upfirdn2d(x.isnan().double().cpu(), torch.ones(taps).double(), padding=[3] * 4) > 0.5
    assert torch.equal(y.isnan().cpu(), reached)


def test_second_order(device):
    x = torch.randn(1, 1, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    f = torch.randn(3, 2, device=device)
    assert torch.autograd.gradgradcheck(lambda x: fatops.upfirdn2d(x, f, [2, 3], [3, 2], [1, 0, -1, 2]).square(), x)


@pytest.mark.parametrize("taps", [1, 4, 5, 12])
def test_wrappers_keep_size_and_brightness(device, taps):
    x = torch.ones(1, 2, 32, 40, device=device)
    f = fatops.setup_filter(
        [math.factorial(taps - 1) / math.factorial(k) / math.factorial(taps - 1 - k) for k in range(taps)], device
    )
    results = [fatops.filter2d(x, f), fatops.downsample2d(x, f), fatops.upsample2d(x, f, up=[2, 1])]
    assert [y.shape[2:] for y in results] == [(32, 40), (16, 20), (32, 80)]
    for y in results:
        assert y[..., 6:10, 12:14].mean().item() == pytest.approx(1, abs=1e-5)


def test_wrappers_pad_as_specified(device):
    x, f = torch.randn(1, 1, 9, 9, device=device), torch.randn(4, 5, device=device)
    assert torch.equal(fatops.filter2d(x, f, 1), fatops.upfirdn2d(x, f, padding=[3, 3, 3, 2]))
    assert torch.equal(fatops.upsample2d(x, f), fatops.upfirdn2d(x, f, up=2, padding=[3, 1, 2, 1], gain=4))
    assert torch.equal(fatops.downsample2d(x, f, 7), fatops.upfirdn2d(x, f, down=7, padding=[-1, -1, -1, -2]))


def test_setup_filter():
    taps = torch.tensor([1.0, 3, 3, 1])
    assert torch.equal(fatops.setup_filter(taps, gain=4), torch.outer(taps, taps) / 16)
    assert taps.tolist() == [1, 3, 3, 1]
    assert fatops.setup_filter(None).tolist() == [[1]]
    assert fatops.setup_filter([1, 3], normalize=False, flip_filter=True, gain=4, separable=True).tolist() == [6, 2]
    long = fatops.setup_filter(range(8))
    assert (type(long), long.shape, long.dtype) == (np.ndarray, (8,), np.float32)
    with pytest.raises(ValueError, match=r"f must be 1-D to be separable, got shape \[2, 2\]"):
        fatops.setup_filter(np.ones((2, 2)), separable=True)


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8), (2, 3, 0, 8)])
def test_empty(device, shape):
    x = torch.zeros(shape, device=device, requires_grad=True)
    y = fatops.upfirdn2d(x, torch.ones(4, 4, device=device), padding=2)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((*shape[:2], shape[2] + 1, 9), shape)
    assert (y == 0).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(3, 8, 8)}, ValueError, r"x must have shape \[N, C, H, W\], got \[3, 8, 8\]"),
        ({"f": torch.ones(2, 2, 2)}, ValueError, r"f must have shape \[taps\] or \[height, width\]"),
        ({"f": torch.ones(9)}, ValueError, "padded width must be at least the filter's 9 taps, got 8"),
        ({"f": torch.ones(3).int()}, ValueError, "f must be float16, .* got int32"),
        ({"f": [1, 3, 3, 1]}, TypeError, "f must be a PyTorch array like the first argument, got list"),
        ({"up": 0}, ValueError, "up must be between 1 and 65536, got 0"),
        ({"down": 1.5}, TypeError, "down must be an integer, got 1.5"),
        ({"padding": [1, 2, 3]}, ValueError, r"padding must be an integer, or 2 or 4 of them, got \[1, 2, 3\]"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fatops.upfirdn2d(**{"x": torch.zeros(1, 3, 8, 8), "f": None, **change})
