"""The steps of a modulated convolution, from which a generator can be built with one pass between two convolutions.

    conv(x[n], weight * styles[n]) * demodulation[n] = conv(x[n] * input_scale[n], shared weight) * output_scale[n]

Each step is one fused kernel if its tensors are plain and need no gradient, and `activate` has a kernel for its
gradient too. Otherwise a step is composed from PyTorch's functions and fatops' other operators, which have second
derivatives and work under every compiler, transform and exporter.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fatops._backends.tracing import is_compiling, route
from fatops._ops import convolution
from fatops._ops.bias_act import bias_act
from fatops._ops.filtered_lrelu import filtered_lrelu
from fatops._ops.modulation_kernels import ACTIVATE, ACTIVATE_BACKWARD, FILTER_SCALED, MODULATE_WEIGHT
from fatops._ops.upfirdn2d import centred_padding, parse_padding, upfirdn2d

EPSILON = 1e-8
# Widths such as StyleGAN3's 203 are filled up to a multiple of this, for which cuDNN has its fastest kernels.
# On an H200 at batch 8, StyleGAN3-T / -R take 25.3 / 25.4 ms with 8, 20.1 / 24.4 with 16, 18.5 / 25.3 with 32 and
# 20.0 / 25.3 with 64. With `cudnn.benchmark`, 16 takes 18.4 / 24.2.
_CHANNEL_MULTIPLE = 16
_MOST_COLOURS = 3  # Of the backward kernel.
# On the CPU, PyTorch 1.12 misreads channels-last operands that have a size of 1, and gives wrong results.
_CPU_NEEDS_PLANES = torch.__version__.startswith("1.")


class Split(NamedTuple):
    """The factors of a modulated weight. fatops/modulated_conv2d.h says why they cannot overflow."""

    weight: Tensor
    input_scale: Tensor
    output_scale: Tensor


class Blur(NamedTuple):
    """Arguments of `upfirdn2d`."""

    taps: Tensor | None
    padding: Sequence[int]
    gain: float


class Activation(NamedTuple):
    """Arguments of `bias_act`."""

    act: str = "linear"
    alpha: float | None = None
    gain: float | None = None
    clamp: float | None = None


class ToRgb(NamedTuple):
    """A 1 x 1 modulated convolution without demodulation. Its clamped result is added to `base`."""

    weight: Tensor
    """[colours, C]"""
    styles: Tensor
    bias: Tensor
    clamp: float | None
    base: Tensor | None


_LINEAR = Activation()


def records_kernels(first: Tensor, *others: Tensor | None) -> bool | None:
    """Whether autograd records a call of the kernels, or None if they cannot be called."""
    count = 1 + len(others)
    return None if is_compiling() or first.is_meta else route(count, count, (first, *others))


def padded(channels: int) -> int:
    return -(-channels // _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE


def _per_plane(scale: Tensor, x: Tensor) -> Tensor:
    return scale.to(x.dtype)[:, :, None, None]


def channels_last(x: Tensor) -> Tensor:
    """Unlike `contiguous(memory_format=...)`, this works under vmap."""
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def split_weight(
    weight: Tensor,
    styles: Tensor,
    dtype: torch.dtype,
    *,
    demodulate: bool = True,
    epsilon: float = EPSILON,
    input_gain: Tensor | None = None,
    up: int = 1,
    flip_weight: bool = True,
    padded_channels: tuple[int, int] | None = None,
) -> Split:
    """The weight is as `convolve` takes it: in `dtype`, and filled up with zeros to `padded_channels`, (O, I)."""
    transposed = up > 1
    flip = bool(flip_weight) == transposed  # A transposed convolution does not correlate.
    if records_kernels(weight, styles, input_gain) is False:
        attributes = (dtype, padded_channels, transposed, bool(demodulate), epsilon, flip)
        return Split(*MODULATE_WEIGHT(weight, styles, input_gain, *attributes))
    real = torch.promote_types(dtype, torch.float32)
    weight, styles = weight.to(real), styles.to(real)
    # The divisors cancel, so they need no gradient.
    of_styles = _divisor(styles.detach().abs().amax(1, keepdim=True), 0 if demodulate else 1)
    output_scale = of_styles.expand(-1, weight.shape[0])
    if demodulate:
        energy = (weight * weight).sum((2, 3))
        of_weight = _divisor(energy.detach().sum(1).sqrt(), 0)
        modulated = ((styles * styles)[:, None] * energy).sum(2)
        output_scale = output_scale * of_weight * (modulated + epsilon).rsqrt()
        weight = weight / of_weight[:, None, None, None]
    if input_gain is not None:
        weight = weight * input_gain.to(real)
    if padded_channels is not None and padded_channels != weight.shape[:2]:
        outputs, inputs = (size - own for size, own in zip(padded_channels, weight.shape))
        # The TorchScript exporter must know a convolution's weight's shape, and loses it in a pad.
        shape = (*padded_channels, *map(int, weight.shape[2:]))
        weight = functional.pad(weight, [0, 0, 0, 0, 0, inputs, 0, outputs]).reshape(shape)
    weight = weight.to(dtype).flip(2, 3) if flip else weight.to(dtype)
    return Split(channels_last(weight.transpose(0, 1) if transposed else weight), styles / of_styles, output_scale)


def _divisor(size: Tensor, above: float) -> Tensor:
    return torch.where((size > above) & (size < math.inf), size, torch.ones_like(size))


def convolve(x: Tensor, weight: Tensor, up: int, padding: Any, taps: Tensor | None) -> tuple[Tensor, Blur | None]:
    """The convolution with a `Split`'s weight, and the blur that must follow it.

    Convolutions commute, so the filter that upsamples can come last, and the weight then meets none of the zeros.
    """
    if _CPU_NEEDS_PLANES and not x.is_cuda:
        x, weight = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, weight))
    if up == 1:
        left, right, top, bottom = parse_padding(padding)
        if left == right >= 0 and top == bottom >= 0:
            return convolution.conv2d(x, weight, padding=(top, left)), None
        for limit in (max, min):  # One call would crop first, and refuse to take more than the image has.
            x = functional.pad(x, [limit(side, 0) for side in (left, right, top, bottom)])
        return convolution.conv2d(x, weight), None
    left, right, top, bottom = centred_padding(padding, taps, (up, up), 1)
    height, width = weight.shape[2:]
    sides = (left - width + 1, right - width + up, top - height + 1, bottom - height + up)
    return convolution.conv_transpose2d(x, weight, stride=up), Blur(taps, [int(side) for side in sides], up * up)


def activate(
    x: Tensor,
    scale: Tensor | None,
    *,
    blur: Blur | None = None,
    noise: Tensor | None = None,
    noise_strength: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Activation = _LINEAR,
    next_scale: Tensor | None = None,
    to_rgb: ToRgb | None = None,
    only_rgb: bool = False,
) -> tuple[Any, Any]:
    """(v * next_scale, to_rgb(v)), where v = bias_act(blur(x) * scale + noise * noise_strength, bias)."""
    weight, styles, rgb_bias, rgb_clamp, base = to_rgb or (None,) * 5
    operands = (scale, noise, noise_strength, bias, next_scale, weight, styles)
    taps = None if blur is None else blur.taps
    records = records_kernels(x, taps, *operands, rgb_bias, base) if _has_kernel(activation) else None
    if blur is not None and not (records is False and to_rgb is None and taps is not None and taps.shape == (4, 4)):
        x, taps, blur = upfirdn2d(x, taps, padding=blur.padding, gain=blur.gain), None, None
    if records is False:
        _, padding, blur_gain = blur or (None, None, None)
        attributes = (padding, blur_gain, *_rectifier(activation), rgb_clamp, (not only_rgb, to_rgb is not None))
        return ACTIVATE(x, taps, *operands, rgb_bias, base, *attributes)
    has_backward = records and (weight is None or len(weight) <= _MOST_COLOURS)
    y, rgb = (_Activate.apply if has_backward else _composed)(activation, only_rgb, channels_last(x), *operands)
    if rgb is not None:
        rgb = bias_act(rgb, rgb_bias, clamp=rgb_clamp)
    return y, rgb if base is None else rgb + base


def is_shared(noise: Tensor) -> bool:
    """Whether it is the same in all channels, as the kernels' noise is."""
    return noise.ndim < 3 or noise.shape[-3] == 1


def expanded(noise: Tensor, batch: int, size: tuple[int, int]) -> Tensor:
    """Shared noise in one of the two shapes that the kernels take."""
    return noise.expand(size) if noise.ndim < 3 else noise.expand(batch, 1, *size)


def _has_kernel(activation: Activation) -> bool:
    return activation.act in ("linear", "lrelu") and (activation.gain is None or activation.gain > 0)


def _rectifier(activation: Activation) -> tuple[float, float, float | None]:
    """The kernels' slope, gain and clamp."""
    act, alpha, gain, clamp = activation
    if act == "linear":
        return 1, gain or 1, clamp
    return 0.2 if alpha is None else alpha, gain or math.sqrt(2), clamp


def _composed(activation: Activation, only_rgb: bool, x: Tensor, *operands: Any) -> tuple[Any, Any]:
    scale, noise, noise_strength, bias, next_scale, weight, styles = operands
    if scale is not None:
        x = x * _per_plane(scale, x)
    if noise is not None:
        x = channels_last(x + (noise if noise_strength is None else noise * noise_strength).to(x.dtype))
    if bias is not None or activation != _LINEAR:
        x = bias_act(x, bias, 1, *activation)
    rgb = None
    if weight is not None:
        rgb = convolution.conv2d(x * _per_plane(styles, x), weight.to(x.dtype)[:, :, None, None])
        rgb = rgb.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    return None if only_rgb else x if next_scale is None else x * _per_plane(next_scale, x), rgb


class _Activate(torch.autograd.Function):
    """`_composed` in one kernel each way. A gradient that is differentiated again comes from `_composed`."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, only_rgb: bool, x: Tensor, *operands: Any) -> tuple[Any, Any]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *operands)
        ctx.options = (activation, only_rgb)
        wanted = (not only_rgb, operands[-1] is not None)
        return ACTIVATE(x, None, *operands, None, None, None, None, *_rectifier(activation), None, wanted)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_rgb: Tensor | None) -> tuple[Any, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        grads = [grad for grad in (grad_y, grad_rgb) if grad is not None]
        if not grads:
            return (None,) * (2 + len(saved))
        if torch.is_grad_enabled() or not convolution.are_ordinary(*grads):
            return (None, None, *_gradients_of_composed(ctx.options, saved, needed, (grad_y, grad_rgb)))
        x, _, noise, strength, _, _, weight, styles = saved
        wanted = (True, needed[2] or needed[3], True)
        grad_y = None if grad_y is None else channels_last(grad_y)
        grad_x, of_noise, sums = ACTIVATE_BACKWARD(x, grad_y, grad_rgb, *saved[1:], *_rectifier(ctx.options[0]), wanted)
        formulas: list[Callable[[], Any]] = [
            lambda: grad_x,
            lambda: sums[:, 0],
            lambda: (of_noise if strength is None else of_noise * strength).sum_to_size(noise.shape),
            lambda: (of_noise * noise).sum(),
            lambda: sums[:, 1].sum(0),
            lambda: sums[:, 2],
            lambda: None if grad_rgb is None else (sums[:, 3:] * styles[:, None]).sum(0),
            lambda: None if grad_rgb is None else (sums[:, 3:] * weight).sum(1),
        ]
        return (None, None, *(formula() if is_needed else None for formula, is_needed in zip(formulas, needed)))


def _gradients_of_composed(options: Any, saved: Any, needed: Sequence[bool], grads: Any) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view stands for one use of an operand, which may also lie behind another operand.
        operands = [tensor.view_as(tensor) if is_needed else tensor for tensor, is_needed in zip(saved, needed)]
        pairs = [
            pair for pair in zip(_composed(*options, *operands), grads) if pair[1] is not None and pair[0].requires_grad
        ]
    if not pairs:
        return [None] * len(saved)
    results, given = zip(*pairs)
    leaves = [tensor for tensor, is_needed in zip(operands, needed) if is_needed]
    found = iter(torch.autograd.grad(results, leaves, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if is_needed else None for is_needed in needed]


def filter_scaled(
    x: Tensor,
    scale: Tensor,
    next_scale: Tensor | None,
    fu: Tensor | None,
    fd: Tensor | None,
    bias: Tensor,
    *attributes: Any,
) -> Tensor:
    """filtered_lrelu(x * scale, fu, fd, bias, *attributes) * next_scale. Channels beyond the scales' become zeros."""
    if records_kernels(x, bias, fu, fd, scale, next_scale) is False:
        return FILTER_SCALED(x, bias, fu, fd, scale, next_scale, *attributes)
    x = filtered_lrelu(activate(x, with_channels_of(x, scale))[0], fu, fd, with_channels_of(x, bias), *attributes)
    return x if next_scale is None else activate(x, with_channels_of(x, next_scale))[0]


def with_channels_of(x: Tensor, values: Tensor) -> Tensor:
    """`values` [..., C], with zeros for the further channels of `x`."""
    spare = int(x.shape[1]) - int(values.shape[-1])
    return functional.pad(values, [0, spare]) if spare else values
