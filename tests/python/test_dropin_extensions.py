"""The stand-ins for StyleGAN's compiled extensions, called as a fork's autograd Functions call them."""

import math

import pytest
import torch
from torch.nn import functional

from fatops.dropin.stand_ins import (
    bias_act_plugin,
    filtered_lrelu_plugin,
    fused_act_extension,
    upfirdn2d_extension,
    upfirdn2d_plugin,
)
from fatops.reference import with_torch

ABSENT = torch.empty(0)
ACTIVATIONS = ["linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"]


def random(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (2, 3, 4, 5)])
@pytest.mark.parametrize(("act", "slope"), [(1, 1), (3, 0.3)])
def test_fused_bias_act(device, shape, act, slope):
    x, b, dy, db = (random(device, *size) for size in (shape, (3,), shape, (3,)))
    along_channels = (3, *[1] * (len(shape) - 2))
    expected = 2 * functional.leaky_relu(x + b.view(along_channels), slope)
    y = fused_act_extension.fused_bias_act(x, b, ABSENT, act, 0, 0.3, 2)
    torch.testing.assert_close(y, expected)
    assert not y.requires_grad
    for bias, total in [(ABSENT, dy), (db, dy + db.view(along_channels))]:
        (gradient,) = torch.autograd.grad(expected, x, total, retain_graph=True)
        torch.testing.assert_close(fused_act_extension.fused_bias_act(dy, bias, y, act, 1, 0.3, 2), gradient)
    assert not fused_act_extension.fused_bias_act(dy, db, y, act, 2, 0.3, 2).any()


@pytest.mark.parametrize("channels", [1, 3])
def test_upfirdn2d_of_planes(device, channels):
    x, kernel = random(device, 4, 6, 7, channels), random(device, 3, 4)
    y = upfirdn2d_extension.upfirdn2d(x, kernel, 2, 3, 1, 2, 1, 2, -1, 3)
    expected = with_torch.upfirdn2d(x.permute(0, 3, 1, 2), kernel, (2, 3), (1, 2), (1, 2, -1, 3))
    torch.testing.assert_close(y, expected.permute(0, 2, 3, 1))
    assert y.is_contiguous()


def test_upfirdn2d_plugin(device):
    x, f = random(device, 2, 3, 6, 7), random(device, 3, 4)
    expected = with_torch.upfirdn2d(x, f, (2, 3), (1, 2), (1, 2, -1, 3), True, 3)
    torch.testing.assert_close(upfirdn2d_plugin.upfirdn2d(x, f, 2, 3, 1, 2, 1, 2, -1, 3, True, 3), expected)


@pytest.mark.parametrize("act", ACTIVATIONS)
@pytest.mark.parametrize("clamp", [None, 0.7])
def test_bias_act_plugin_to_the_second_order(device, act, clamp):
    x, dy, ddx, b = *(random(device, 2, 4, 3) for _ in range(3)), random(device, 3)
    expected = with_torch.bias_act(x, b, 2, act, 0.3, 1.5, clamp)
    (first,) = torch.autograd.grad(expected, x, dy, create_graph=True)
    (second,) = torch.autograd.grad(first + 0 * x, x, ddx)
    options = (2, ACTIVATIONS.index(act) + 1, 0.3, 1.5, clamp or -1)
    y = bias_act_plugin.bias_act(x, b, ABSENT, ABSENT, ABSENT, 0, *options)
    saved = (x, ABSENT) if act == "swish" else (ABSENT, y)
    ours = [
        bias_act_plugin.bias_act(dy, b, *saved, ABSENT, 1, *options),
        bias_act_plugin.bias_act(ddx, b, *saved, dy, 2, *options),
    ]
    torch.testing.assert_close([y, *ours], [expected, first, second])


def test_bias_act_plugin_sees_a_clamp_that_rounds_down(device):
    if device == "cpu" and torch.__version__ < "2.4":
        pytest.skip("needs the fp16 activations of PyTorch 2.4 on the CPU")
    x, options = torch.tensor([[500.0, 1]], dtype=torch.float16, device=device), (1, 3, 0.2, 1, 181.02)
    y = bias_act_plugin.bias_act(x, ABSENT, ABSENT, ABSENT, ABSENT, 0, *options)
    assert bias_act_plugin.bias_act(torch.ones_like(x), ABSENT, ABSENT, y, ABSENT, 1, *options).tolist() == [[0, 1]]


@pytest.mark.parametrize("clamp", [math.inf, 0.7])
def test_filtered_lrelu_plugin_and_its_adjoint(device, clamp):
    x, b, fu, fd = random(device, 2, 3, 9, 9), random(device, 3), random(device, 6), random(device, 4, 4)
    expected = with_torch.filtered_lrelu(x, fu, fd, b, 3, 2, (2, 4, 2, 4), 1.5, 0.3, clamp)
    for write_signs in (False, True):
        arguments = (x, fu, fd, b, ABSENT, 3, 2, 2, 4, 2, 4, 0, 0, 1.5, 0.3, clamp, False, write_signs)
        y, signs, status = filtered_lrelu_plugin.filtered_lrelu(*arguments)
        torch.testing.assert_close(y, expected)
        assert (status, signs.numel() > 0) == (0, write_signs)
    # The adjoint pads its middle stage for the last filter, and so starts that much before the signs.
    dy, start = torch.randn_like(y), 2 - (6 - 1)
    padding = [(4 - 1) - start, 9 * 3 - y.shape[3] * 2 + 2 - (3 - 1)] * 2
    arguments = (dy, fd, fu, 0 * b, signs, 2, 3, *padding, start, start, 1.5 * 3**2 / 2**2, 0.3, math.inf, True, False)
    dx = filtered_lrelu_plugin.filtered_lrelu(*arguments)[0]
    torch.testing.assert_close(dx, torch.autograd.grad(expected, x, dy)[0])


def test_bad_arguments():
    x = torch.ones(1, 2)
    with pytest.raises(ValueError, match=r"act must be 1 \(linear\) or 3 \(leaky ReLU\), got 2"):
        fused_act_extension.fused_bias_act(x, ABSENT, ABSENT, 2, 0, 0.2, 1)
    with pytest.raises(ValueError, match=r"refer must have the shape of input, \[1, 2\], got \[0\]"):
        fused_act_extension.fused_bias_act(x, ABSENT, ABSENT, 3, 1, 0.2, 1)
    with pytest.raises(ValueError, match="act must be between 1 and 9, got 10"):
        bias_act_plugin.bias_act(x, ABSENT, ABSENT, ABSENT, ABSENT, 0, 1, 10, 0, 1, -1)
    with pytest.raises(ValueError, match=r"input must have shape \[planes, height, width, channels\], got \[1, 2\]"):
        upfirdn2d_extension.upfirdn2d(x, x, 1, 1, 1, 1, 0, 0, 0, 0)
