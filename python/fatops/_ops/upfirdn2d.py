"""Upsampling, filtering and downsampling of image planes. It and its adjoint are each other's gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fatops._arguments import Array, as_finite, as_float, as_ints, expect_impl, frozen, is_tensor
from fatops._backends.description import Result, is_channels_last, widened
from fatops._backends.operator import Operator, backend_of


def upfirdn2d(
    x: Array,
    f: Array | None,
    up: Any = 1,
    down: Any = 1,
    padding: Any = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Array:
    """Inserts `up - 1` zeros after each pixel, pads, convolves with `f`, and keeps every `down`-th pixel.

    It has derivatives of every order.

    Args:
        x: [N, C, H, W], with any strides. A channels_last input gives a channels_last result.
        f: [height, width], or 1-D for its outer product with itself, or None for no filtering.
            A NumPy filter is copied to `x`'s device on every call.
        up, down: An integer, or (x, y).
        padding: An integer, (x, y), or (left, right, top, bottom), in upsampled pixels. Negative values crop.
        flip_filter: Correlates instead of convolving.
        gain: Scales the result.
        impl: StyleGAN's "cuda" or "ref". Both run the same kernels.
    """
    if impl != "cuda":
        expect_impl(impl)
    return FORWARD(x, beside(x, f) if isinstance(f, np.ndarray) else f, up, down, padding, flip_filter, gain)


def filter2d(
    x: Array, f: Array | None, padding: Any = 0, flip_filter: bool = False, gain: float = 1, impl: str = "cuda"
) -> Array:
    """Filters `x` and keeps its size. `padding` is added to what that takes."""
    return upfirdn2d(x, f, 1, 1, centred_padding(padding, f, (1, 1), 0), flip_filter, gain, impl)


def upsample2d(
    x: Array,
    f: Array | None,
    up: Any = 2,
    padding: Any = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Array:
    """Enlarges `x` by `up` and keeps its brightness."""
    factors = parse_factors("up", up)
    padding = centred_padding(padding, f, factors, 1)
    return upfirdn2d(x, f, up, 1, padding, flip_filter, upsampling_gain(gain, factors), impl)


def downsample2d(
    x: Array,
    f: Array | None,
    down: Any = 2,
    padding: Any = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Array:
    """Shrinks `x` by `down`."""
    padding = centred_padding(padding, f, parse_factors("down", down), -1)
    return upfirdn2d(x, f, 1, down, padding, flip_filter, gain, impl)


def setup_filter(
    f: Any,
    device: Any = None,
    normalize: bool = True,
    flip_filter: bool = False,
    gain: float = 1,
    separable: bool | None = None,
) -> Array:
    """Makes a float32 filter for `upfirdn2d`, and leaves `f` as it is.

    Args:
        f: A number, None for 1, or 1-D or 2-D taps.
        device: Where to put a PyTorch result. With none, a tensor gives a CPU tensor, and anything else a NumPy array.
        normalize: Divides by the sum.
        flip_filter: Reverses every axis.
        gain: The gain that the filter should have when it is applied.
        separable: Keeps a 1-D filter so, instead of taking its outer product. By default, from 8 taps on.
    """
    values = f.tolist() if hasattr(f, "tolist") else f
    try:
        taps = np.array(1 if f is None else values, dtype=np.float32, ndmin=1)
    except (TypeError, ValueError):
        raise TypeError(f"f must be a number, or 1-D or 2-D taps, got {f!r}") from None
    filter_size(taps)
    if not np.isfinite(taps).all():
        raise ValueError(f"f must be finite in float32, got {taps[~np.isfinite(taps)][0]}")
    if separable and taps.ndim == 2:
        raise ValueError(f"f must be 1-D to be separable, got shape {list(taps.shape)}")
    if is_tensor(f) and f.requires_grad:  # The same steps on the tensor itself keep its gradient.
        taps = f.float().reshape(taps.shape)
    if taps.ndim == 1 and not (len(taps) >= 8 if separable is None else separable):
        taps = taps[:, None] * taps
    if normalize:
        total = taps.sum()
        if total == 0 or not abs(total) < math.inf:
            raise ValueError(f"f must not sum to 0 or overflow if it is to be normalised, got a sum of {total}")
        taps = taps / total
    gain = as_finite("gain", gain)
    if gain < 0 and taps.ndim == 1:
        raise ValueError(f"gain must be at least 0 for a separable filter, got {gain}")
    if flip_filter:
        taps = taps.reshape(-1)[list(range(len(taps.reshape(-1))))[::-1]].reshape(taps.shape)
    taps = taps * gain ** (taps.ndim / 2)
    if device is None and not is_tensor(f):
        return taps
    import torch

    return torch.as_tensor(taps, device=torch.device("cpu" if device is None else device))


def filter_size(f: Array | None, name: str = "f") -> tuple[int, int]:
    """(width, height)."""
    if f is None:
        return 1, 1
    if not hasattr(f, "ndim"):
        raise TypeError(f"{name} must be an array or None, got {type(f).__name__}")
    shape = f.shape
    if len(shape) not in (1, 2) or shape[0] == 0 or shape[-1] == 0:
        raise ValueError(f"{name} must have shape [taps] or [height, width] with at least one tap, got {list(shape)}")
    return shape[-1], shape[0]


def parse_factors(name: str, factors: Any) -> tuple[int, int]:
    """(x, y)."""
    if type(factors) is int:
        return factors, factors
    along_x, along_y = as_ints(name, factors, 2)
    return along_x, along_y


def parse_padding(padding: Any) -> tuple[int, int, int, int]:
    """(left, right, top, bottom)."""
    if type(padding) is int:
        return padding, padding, padding, padding
    if hasattr(padding, "__len__") and getattr(padding, "ndim", 1) == 1 and len(padding) != 4:
        if len(padding) != 2:
            raise ValueError(f"padding must be an integer, or 2 or 4 of them, got {padding!r}")
        padding = [padding[0], padding[0], padding[1], padding[1]]
    left, right, top, bottom = as_ints("padding", padding, 4)
    return left, right, top, bottom


def centred_padding(padding: Any, f: Array | None, factors: tuple[int, int], direction: int) -> tuple[int, ...]:
    """`padding` plus what keeps the image centred. `direction` is 1 for upsampling and -1 for downsampling."""
    left, right, top, bottom = parse_padding(padding)
    if type(padding) is not int:
        # A tracer must see that the padding came from a tensor, or it would keep the example's for every input.
        items = padding if isinstance(padding, (list, tuple)) else [padding]
        left += sum((item - item).sum() for item in items if is_tensor(item))
    (width, height), (along_x, along_y) = filter_size(f), factors
    return (
        left + (width + direction * (along_x - 1)) // 2,
        right + (width - along_x) // 2,
        top + (height + direction * (along_y - 1)) // 2,
        bottom + (height - along_y) // 2,
    )


def upsampling_gain(gain: Any, factors: tuple[int, int]) -> Any:
    """`gain` times what keeps the brightness. A tensor stays one, so that a tracer sees where it came from."""
    return (gain.double() if is_tensor(gain) else as_float("gain", gain)) * factors[0] * factors[1]


def beside(x: Array, f: Any) -> Any:
    """A NumPy filter in the library and on the device of `x`. Anything else stays as it is."""
    return backend_of("x", x).to_device(f, x) if isinstance(f, np.ndarray) else f


def _shapes(x: Array, f: Array | None, up: Any, down: Any, padding: Any, *others: Any) -> list[Result]:
    batch, channels, height, width = x.shape
    taps = filter_size(f)
    width, height = (
        max((size * up[axis] + padding[2 * axis] + padding[2 * axis + 1] - taps[axis]) // down[axis] + 1, 0)
        for axis, size in enumerate((width, height))
    )
    return [Result([batch, channels, height, width], None, is_channels_last(x))]


def _gradient_shapes(grad_y: Array, *others: Any) -> list[Result]:
    return [Result([*grad_y.shape[:2], *others[-1]], None, is_channels_last(grad_y))]


def _record(run: Any, ctx: Any, *arguments: Any) -> Array:
    y = run(FORWARD, arguments)
    ctx.save_for_backward(arguments[1])
    ctx.adjoint, ctx.attributes = BACKWARD, (*frozen(arguments[2:]), arguments[0].shape[2:])
    return y


def _record_backward(run: Any, ctx: Any, *arguments: Any) -> Array:
    ctx.save_for_backward(arguments[1])
    ctx.adjoint, ctx.attributes = FORWARD, arguments[2:-1]
    return run(BACKWARD, arguments)


def _backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return (ctx.adjoint(grad, *ctx.saved_tensors, *ctx.attributes),)


def _composed(x: Array, f: Array | None, *attributes: Any) -> Array:
    from fatops.reference import with_torch

    return with_torch.upfirdn2d(widened(x), f, *attributes).to(x.dtype)


FORWARD = Operator("upfirdn2d", _shapes, _record, _backward, differentiable=1, composed=_composed)
BACKWARD = Operator("upfirdn2d_backward", _gradient_shapes, _record_backward, _backward, differentiable=1)
