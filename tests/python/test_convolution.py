"""The convolutions behind modulated_conv2d and conv2d_gradfix have the derivatives of PyTorch's own."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from fatops._ops import convolution

CASES = {
    "padded": ("conv2d", (6, 4, 3, 3), {"padding": 1}),
    "strided": ("conv2d", (6, 2, 3, 2), {"stride": [2, 3], "dilation": (2,), "groups": 2}),
    "transposed": (
        "conv_transpose2d",
        (4, 3, 3, 3),
        {"stride": 2, "padding": (1, 0), "output_padding": 1, "groups": 2},
    ),
}


@pytest.fixture(params=CASES)
def case(request, device, monkeypatch):
    """Our function, PyTorch's, and their operands."""
    monkeypatch.setattr(convolution, "_is_worthwhile", lambda x, weight: True)
    name, shape, options = CASES[request.param]
    leaves = [
        torch.randn(size, dtype=torch.float64, device=device, requires_grad=True) for size in ((2, 4, 8, 9), shape)
    ]
    ours, theirs = (
        lambda x, w, own=module: getattr(own, name)(x, w * 0.2, **options) for module in (convolution, functional)
    )
    return ours, theirs, leaves


@pytest.mark.parametrize("first", [(0,), (1,), (0, 1)], ids=["x", "weight", "both"])
def test_first_and_second_derivatives(case, first):
    ours, theirs, leaves = case

    def derivatives(function):
        slopes = torch.autograd.grad(function(*leaves).sin().sum(), [leaves[i] for i in first], create_graph=True)
        return slopes, torch.autograd.grad(sum(slope.square().mean() for slope in slopes), leaves)

    assert_close(derivatives(ours), derivatives(theirs))


@pytest.mark.skipif(not hasattr(torch.library, "register_fake"), reason="needs PyTorch 2.4")
def test_a_vectorized_hessian(case):
    *functions, (x, weight) = case
    found = [
        torch.autograd.functional.hessian(
            lambda s, f=f: f(x * s[0], weight * s[1]).sin().sum(), x.new_ones(2), vectorize=True
        )
        for f in functions
    ]
    assert_close(*found)


@pytest.mark.skipif(not hasattr(torch._C, "_will_engine_execute_node"), reason="needs PyTorch 1.13")
def test_no_gradient_is_computed_that_nobody_asked_for(case, monkeypatch):
    ours, _, (x, weight) = case
    asked, usual = [], convolution._gradients
    monkeypatch.setattr(convolution, "_gradients", lambda *given: asked.append(given[-1]) or usual(*given))
    torch.autograd.grad(ours(x, weight).sum(), x)
    assert asked == [(True, False)]


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_only_large_images_leave_pytorchs_node(device):
    weight = torch.randn(4, 4, 3, 3, device=device, requires_grad=True)
    images = [torch.randn(1, 4, side, side, device=device, requires_grad=True) for side in (8, 64)]
    nodes = [type(convolution.conv2d(image, weight).grad_fn).__name__ for image in images]
    assert nodes == ["ConvolutionBackward0", "_ConvolutionBackward"]
