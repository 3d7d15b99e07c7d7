"""DCNv3 and DCNv4, against their formula in pixel coordinates."""

import itertools
import sys
import types

import pytest
import torch
from comparing import assert_matches, check_with_gradients, with_gaps
from torch.testing import assert_close

from fatops import dropin
from fatops.dropin.stand_ins import dcnv4
from fatops.dropin.stand_ins.dcnv3_functions import dcnv3_backward, dcnv3_forward
from fatops.dropin.stand_ins.dcnv4 import ext
from fatops.reference import with_torch

PLAIN = (3, 3, 1, 1, 1, 1, 1, 1, 2, 16, 1.0)
ODD = (3, 2, 2, 1, 2, 0, 2, 3, 3, 5, 1.5)


def by_formula(image, offset, mask, settings, remove_center):
    kh, kw, sh, sw, ph, pw, dh, dw, groups, channels, scale = settings
    height, width = image.shape[1:3]
    taps = [(j, i) for j in range(kw) for i in range(kh) if not (remove_center and (j, i) == (kw // 2, kh // 2))]
    offset, mask = offset.reshape(*offset.shape[:3], groups, -1, 2), mask.reshape(*mask.shape[:3], groups, -1)
    image = image.unflatten(3, (groups, channels))
    n, y, x, g = torch.meshgrid(*map(torch.arange, mask.shape[:4]), indexing="ij")
    rx, ry, total = dw * (kw - 1) // 2, dh * (kh - 1) // 2, 0
    for k, (j, i) in enumerate(taps):
        across = x * sw - pw + rx + scale * (j * dw - rx + offset[..., k, 0])
        down = y * sh - ph + ry + scale * (i * dh - ry + offset[..., k, 1])
        left, top = across.floor().long(), down.floor().long()
        for column, row in itertools.product((0, 1), (0, 1)):
            share = (across - left if column else left + 1 - across) * (down - top if row else top + 1 - down)
            u, v = left + column, top + row
            counts = (across > -1) & (down > -1) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
            pixel = image[n, v.clamp(0, height - 1), u.clamp(0, width - 1), g]
            total = total + (share * counts * mask[..., k])[..., None] * pixel
    return total.flatten(3)


def operands(settings, remove_center, size, device="cpu", dtype=torch.float32, spread=6):
    """Offsets are quarters, so many samples lie on whole positions, and on -1 and the size."""
    kh, kw, sh, sw, ph, pw, dh, dw, groups, channels, _ = settings
    pixels = (2, (size[0] + 2 * ph - dh * (kh - 1) - 1) // sh + 1, (size[1] + 2 * pw - dw * (kw - 1) - 1) // sw + 1)
    points = groups * (kh * kw - remove_center)
    offset = (torch.randn(*pixels, 2 * points) * spread).round() / 4
    tensors = torch.randn(2, *size, groups * channels), offset, torch.randn(*pixels, points)
    return [tensor.to(device, dtype) for tensor in (*tensors, torch.randn(*pixels, groups * channels))]


@pytest.mark.parametrize(
    ("settings", "remove_center", "size", "spread"),
    [(PLAIN, 0, (7, 9), 6), (PLAIN, 1, (4, 8), 6), (ODD, 0, (6, 11), 6), (ODD, 1, (5, 4), 6), (PLAIN, 0, (3, 335), 0)],
)
def test_dcnv3(device, dtype, settings, remove_center, size, spread):
    *inputs, grad = operands(settings, remove_center, size, device, dtype, spread)
    leaves = [tensor.double().cpu().requires_grad_() for tensor in map(torch.clone, inputs)]
    expected = by_formula(*leaves, settings, remove_center)
    last = (256, 1) if remove_center else (256,)
    assert_matches(dcnv3_forward(*inputs, *settings, *last), expected.detach())
    gradients = dcnv3_backward(*map(with_gaps, inputs), *settings, with_gaps(grad), *last)
    for got, truth in zip(gradients, torch.autograd.grad(expected, leaves, grad.double().cpu())):
        assert got.dtype == dtype
        assert_matches(got, truth)


def test_an_empty_batch(device):
    *inputs, grad = (tensor[:0] for tensor in operands(PLAIN, 0, (3, 5), device))
    assert dcnv3_forward(*inputs, *PLAIN, 256).shape == grad.shape
    assert [g.shape for g in dcnv3_backward(*inputs, *PLAIN, grad, 256)] == [tensor.shape for tensor in inputs]


@pytest.mark.parametrize(("remove_center", "softmax"), [(0, False), (1, False), (0, True)])
def test_dcnv4(device, dtype, remove_center, softmax):
    image, offset, mask, grad = operands(PLAIN, remove_center, (5, 6), device, dtype)
    taps = 9 - remove_center
    packed = torch.cat([offset.unflatten(3, (2, -1)), mask.unflatten(3, (2, -1))], 4).flatten(3)
    packed = torch.cat([packed, mask[..., : -6 * taps % 8]], 3)

    def reference(image, packed):
        offset, mask = packed[..., : 6 * taps].unflatten(3, (2, -1)).split([2 * taps, taps], 4)
        return by_formula(image, offset, mask.softmax(4) if softmax else mask, PLAIN, remove_center)

    leaves = [tensor.double().cpu().clone().requires_grad_() for tensor in (image, packed)]
    expected, last = reference(*leaves), (remove_center, 8, 256, softmax)
    assert_matches(ext.dcnv4_forward(image, packed, *PLAIN, 256, *last), expected.detach())
    gradients = ext.dcnv4_backward(image, packed, *PLAIN, 256, grad, *last)
    for got, truth in zip(gradients, torch.autograd.grad(expected, leaves, grad.double().cpu())):
        assert_matches(got, truth)
    if not softmax:
        check_with_gradients(
            lambda image, packed: dcnv4.DCNv4Function.apply(image, packed, *PLAIN, 256, remove_center),
            reference,
            {"image": image, "packed": packed},
        )


def test_flash_attention_takes_one_softmax_over_all_levels(device):
    levels, value, packed = [(3, 5), (4, 2)], torch.randn(2, 23, 2, 8), torch.rand(2, 5, 2, 18)
    tables = torch.tensor(levels, device=device), torch.tensor([0, 15], device=device)

    def reference(value, packed):
        weights = packed[..., 12:].softmax(3).view(2, 5, 2, 2, 3)
        return with_torch.ms_deform_attn(value, levels, packed[..., :12].view(2, 5, 2, 2, 3, 2), weights)

    def attend(value, packed):
        return dcnv4.FlashDeformAttnFunction.apply(value, *tables, packed, 64, 3)

    value, packed = value.to(device).requires_grad_(), packed.to(device).requires_grad_()
    output = check_with_gradients(attend, reference, {"value": value, "packed": packed})
    assert_close(ext.flash_deform_attn_forward(value, *tables, packed, 64, 3, 8, 256), output)
    expected = torch.autograd.grad(attend(value, packed), (value, packed), output)
    assert_close(ext.flash_deform_attn_backward(value, *tables, packed, output, 64, 3, 8, 256), list(expected))


def test_the_layer(device):
    layer = dcnv4.DCNv4(32, group=2, dw_kernel_size=3, center_feature_scale=True).to(device, torch.float64)
    x = torch.randn(2, 15, 32, dtype=torch.float64, device=device)
    value = layer.value_proj(x)
    assert_close(layer(x, (3, 5)), layer.output_proj(value / 2))
    with torch.no_grad():
        # Each group's tap 7, which is to the right, is moved one pixel back to the centre.
        layer.offset_mask.bias[[14, 41]], layer.offset_mask.bias[[25, 52]] = -1, 3
    assert_close(layer(x, (3, 5)), layer.output_proj(value * 2))
    with pytest.raises(ValueError, match=r"input must have shape \[N, 4 \* 4, 32\], got \[2, 15, 32\]"):
        layer(x)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.zeros(2, 3, 5, 31), r"input must have shape \[2, 3, 5, 32\]"),
        (1, torch.zeros(2, 5, 3, 36), r"offset must have shape \[2, 3, 5, 36\]"),
        (2, torch.zeros(2, 3, 5, 18, dtype=torch.int32), "mask must be float16"),
        (3, 9, "padded height must be at least 9, got 5"),
        (6, 0, "stride must be between 1"),
        (13, float("nan"), "offset_scale must be finite"),
    ],
)
def test_bad_arguments_are_named(place, value, message):
    arguments = [*operands(PLAIN, 0, (3, 5))[:3], *PLAIN, 256]
    with pytest.raises(TypeError, match=r"im2col_step\[, remove_center\]; got 11 arguments"):
        dcnv3_forward(*arguments[:-1])
    arguments[place] = value
    with pytest.raises(ValueError, match=message):
        dcnv3_forward(*arguments)


def test_the_names_are_served_and_dcnv3_has_a_version(install, monkeypatch):
    known = []
    resources = types.SimpleNamespace(Distribution=dict, working_set=types.SimpleNamespace(add=known.append))
    monkeypatch.setitem(sys.modules, "pkg_resources", resources)
    install({"detrex/__init__.py": "", "DCNv4/README": ""})
    dropin.enable()
    import DCNv3
    import DCNv4.ext
    from DCNv4.modules.dcnv4 import DCNv4 as Layer
    from detrex import _C

    assert DCNv3.dcnv3_forward is _C.dcnv3_forward is dcnv3_forward
    assert known == [{"project_name": "DCNv3", "version": "1.1"}]
    assert (DCNv4.DCNv4, DCNv4.ext.__file__) == (Layer, ext.__file__)
