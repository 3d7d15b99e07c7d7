"""Checks the arguments of one modulated layer, and runs the steps of modulation.py on them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fatops._arguments import as_finite, as_float, as_int
from fatops._backends.onnx_export import expect_constants
from fatops._backends.tensor_checks import expect_floats
from fatops._backends.tensors import TORCH
from fatops._backends.tracing import is_compiling, is_jit_tracing
from fatops._ops.modulation import (
    Activation,
    Blur,
    activate,
    convolve,
    expanded,
    is_shared,
    records_kernels,
    split_weight,
)
from fatops._ops.upfirdn2d import beside, filter_size, parse_padding

_MOST_UP = 1 << 16


def whole_layer(
    x: Tensor,
    weight: Tensor,
    styles: Tensor,
    noise: Tensor | None,
    bias: Tensor | None,
    up: int,
    padding: Any,
    taps: Any,
    demodulate: bool,
    flip_weight: bool,
    input_gain: Tensor | None,
    act: str,
    alpha: float | None,
    gain: float | None,
    clamp: float | None,
) -> Tensor:
    """`fatops.modulated_conv2d`."""
    expect_constants((weight, taps), up=up, padding=padding, alpha=alpha, gain=gain, clamp=clamp)
    up, padding = as_int("up", up, 1, _MOST_UP), parse_padding(padding)
    taps = beside(x, taps) if up > 1 else None
    activation = Activation(
        act,
        None if alpha is None else as_finite("alpha", alpha),
        None if gain is None else as_finite("gain", gain),
        None if clamp is None else as_float("clamp", clamp),
    )
    optional = {"noise": noise, "bias": bias, "resample_filter": taps, "input_gain": input_gain}
    _check_kinds({"x": x, "weight": weight, "styles": styles, **{k: v for k, v in optional.items() if v is not None}})
    if is_compiling() or not is_jit_tracing():  # That tracer would warn of each size that is compared.
        _check_shapes(x, weight, styles, noise, bias, taps, input_gain, up, padding)
    x = TORCH.autocast(x)
    split = split_weight(
        weight, styles, x.dtype, demodulate=demodulate, input_gain=input_gain, up=up, flip_weight=flip_weight
    )
    # PyTorch 1.12 cannot convolve an empty batch with a channels-last weight.
    shared = split.weight.contiguous() if records_kernels(x) is not None and len(x) == 0 else split.weight
    x, blur = convolve(activate(x, split.input_scale)[0], shared, up, padding, taps)
    if noise is not None and records_kernels(noise) is not None:
        if not is_shared(noise):
            x = activate(x, split.output_scale, blur=blur)[0] + noise.to(x.dtype)
            return activate(x, None, bias=bias, activation=activation)[0]
        noise = expanded(noise, x.shape[0], _blurred_size(x, blur))
    return activate(x, split.output_scale, blur=blur, noise=noise, bias=bias, activation=activation)[0]


def _blurred_size(x: Tensor, blur: Blur | None) -> tuple[int, int]:
    (width, height), (left, right, top, bottom) = (filter_size(blur.taps), blur.padding) if blur else ((1, 1), (0,) * 4)
    return x.shape[2] + top + bottom - height + 1, x.shape[3] + left + right - width + 1


def _check_kinds(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        expect_floats(name, tensor)
        if tensor.device != tensors["x"].device:
            raise ValueError(f"{name} must be on {tensors['x'].device}, like x, got {tensor.device}")


def _check_shapes(
    x: Tensor, weight: Tensor, styles: Tensor, noise: Any, bias: Any, taps: Any, input_gain: Any, up: int, padding: Any
) -> None:
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise ValueError(f"x must have shape [N, I, H, W], with at least one channel and pixel, got {list(x.shape)}")
    batch, inputs, height, width = x.shape
    if weight.ndim != 4 or weight.shape[1] != inputs or 0 in weight.shape:
        raise ValueError(
            f"weight must have shape [O, {inputs}, height, width] and not be empty, got {list(weight.shape)}"
        )
    outputs = weight.shape[0]
    for name, tensor, shape in (
        ("styles", styles, [batch, inputs]),
        ("bias", bias, [outputs]),
        ("input_gain", input_gain, []),
    ):
        if tensor is not None and list(tensor.shape) != shape:
            raise ValueError(f"{name} must have shape {shape}, got {list(tensor.shape)}")
    filter_size(taps, "resample_filter")
    left, right, top, bottom = padding
    size = [height * up + top + bottom, width * up + left + right]
    if size[0] < weight.shape[2] or size[1] < weight.shape[3]:
        raise ValueError(
            f"x must be at least as large as the kernel, {list(weight.shape[2:])}, once it is upsampled and padded, "
            f"got {size}"
        )
    result = [batch, outputs, size[0] - weight.shape[2] + 1, size[1] - weight.shape[3] + 1]
    if noise is not None and (
        noise.ndim > 4 or any(own != 1 and own != size for own, size in zip(noise.shape[::-1], result[::-1]))
    ):
        raise ValueError(f"noise must broadcast to the result's shape, {result}, got {list(noise.shape)}")
