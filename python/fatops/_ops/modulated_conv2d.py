"""StyleGAN's modulated convolution. The work is in modulated_layer.py, which needs PyTorch."""

from __future__ import annotations

from typing import Any

from fatops._arguments import Array, is_tensor
from fatops._ops import modulation_kernels as _modulation_kernels  # noqa: F401 (every operator is defined at import)


def modulated_conv2d(
    x: Array,
    weight: Array,
    styles: Array,
    noise: Array | None = None,
    bias: Array | None = None,
    *,
    up: int = 1,
    padding: Any = 0,
    resample_filter: Array | None = None,
    demodulate: bool = True,
    flip_weight: bool = True,
    input_gain: Array | None = None,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
) -> Array:
    """Convolves each image with `weight` times its own `styles`, then adds `noise` and applies `bias_act`.

    All images share one call of PyTorch's convolution, so the arrays must be tensors. The result is channels_last. It
    has first and second derivatives.

    Args:
        x: [N, I, H, W], with any strides. The result has its dtype, or autocast's.
        weight: [O, I, height, width], in any floating-point dtype, like the other operands.
        styles: [N, I].
        noise: Anything that broadcasts to the result. [height, width] and [N, 1, height, width] are the fastest.
        bias: [O].
        up: Enlarges `x` first, as `upsample2d` does with `resample_filter`.
        padding: An integer, (x, y), or (left, right, top, bottom), in upsampled pixels. Negative values crop.
        resample_filter: A filter, as for `upfirdn2d`. It is ignored if `up` is 1.
        demodulate: Scales each image's weights so that those of an output channel have length 1.
        flip_weight: Correlates, as `conv2d` does. False convolves.
        input_gain: A tensor of shape [], which multiplies the weights after demodulation.
        act, alpha, gain, clamp: As for `bias_act`.
    """
    if not is_tensor(x):
        raise TypeError(f"x must be a PyTorch tensor, got {type(x).__name__}")
    from fatops._ops.modulated_layer import whole_layer

    convolution = (up, padding, resample_filter, demodulate, flip_weight, input_gain)
    return whole_layer(x, weight, styles, noise, bias, *convolution, act, alpha, gain, clamp)
