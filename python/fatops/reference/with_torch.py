"""The operators in plain PyTorch."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional


def ms_deform_attn(
    value: Tensor,
    shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points_per_level: Sequence[int] | None = None,
    discrete: bool = False,
) -> Tensor:
    """One `grid_sample` for each level. The levels lie end to end in `value`."""
    batch, _, heads, channels = value.shape
    queries = locations.shape[1]
    if points_per_level is None:
        points_per_level = [locations.shape[4]] * len(shapes)
        locations, weights = locations.flatten(3, 4), weights.flatten(3, 4)
    maps = value.split([height * width for height, width in shapes], dim=1)
    grids = (locations if discrete else 2 * locations - 1).split(list(points_per_level), dim=3)
    sampled = []
    for (height, width), pixels, grid in zip(shapes, maps, grids):
        image = pixels.flatten(2).transpose(1, 2).reshape(batch * heads, channels, height, width)
        points = grid.transpose(1, 2).flatten(0, 1)
        if discrete:
            column = (points[..., 0] * width + 0.5).long().clamp(0, width - 1)
            row = (points[..., 1] * height + 0.5).long().clamp(0, height - 1)
            planes = torch.arange(batch * heads, device=value.device)[:, None, None]
            sampled.append(image[planes, :, row, column].permute(0, 3, 1, 2))
        else:
            sampled.append(functional.grid_sample(image, points, "bilinear", "zeros", align_corners=False))
    # Stacking keeps each level's copy contiguous; levels with different numbers of points have to be concatenated.
    samples = (
        torch.stack(sampled, dim=-2).flatten(-2) if len(set(points_per_level)) == 1 else torch.cat(sampled, dim=-1)
    )
    output = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return output.view(batch, heads * channels, queries).transpose(1, 2).contiguous()


def dcnv3(image: Tensor, offset: Tensor, mask: Tensor, groups: int, offset_scale: float = 1.0) -> Tensor:
    """With a 3 x 3 window, stride 1 and padding 1: attention with one level, and a point for each tap."""
    batch, height, width, channels = image.shape
    rows, columns, taps = (torch.arange(size, device=image.device).to(image.dtype) for size in (height, width, 3))
    centres = torch.cartesian_prod(rows, columns).flip(1)[:, None, None, None] + 0.5
    samples = (batch, height * width, groups, 1, 9)
    positions = centres + offset_scale * (torch.cartesian_prod(taps, taps) - 1 + offset.reshape(*samples, 2))
    locations = torch.stack([positions[..., 0] / width, positions[..., 1] / height], -1)
    value = image.reshape(*samples[:3], channels // groups)
    return ms_deform_attn(value, [(height, width)], locations, mask.reshape(samples)).view(image.shape)


def locations_and_weights(
    shapes: Sequence[Sequence[int]],
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
    points_per_level: Sequence[int] | None = None,
    box_scale: float = 0.5,
) -> tuple[Tensor, Tensor]:
    """What the fused form of deformable attention works out for itself."""
    counts = list(points_per_level or [offsets.shape[4]] * len(shapes))
    level = [index for index, count in enumerate(counts) for _ in range(count)]
    flat = offsets if points_per_level else offsets.flatten(3, 4)
    reference = reference_points.expand(-1, -1, len(shapes), -1)[:, :, None, level]
    if reference.shape[-1] == 2:
        locations = reference + flat / reference.new_tensor([shapes[index][::-1] for index in level])
    else:
        scale = reference.new_tensor([[box_scale / counts[index]] for index in level])
        locations = reference[..., :2] + flat * reference[..., 2:] * scale
    return locations.view(offsets.shape), logits.flatten(3).softmax(-1).view(logits.shape)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda t: t,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": functional.elu,
    "selu": functional.selu,
    "softplus": lambda t: functional.softplus(t, threshold=40),
    "swish": lambda t: torch.sigmoid(t) * t,
}


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
) -> Tensor:
    if b is not None:
        x = x + b.reshape([-1 if axis == dim else 1 for axis in range(x.ndim)])
    x = functional.leaky_relu(x, 0.2 if alpha is None else alpha) if act == "lrelu" else _ACTIVATIONS[act](x)
    if gain is None:
        gain = math.sqrt(2) if act in ("relu", "lrelu", "swish") else 1
    if gain != 1:
        x = x * gain
    return x if clamp is None else x.clamp(-clamp, clamp)


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: Sequence[int] = (1, 1),
    down: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    """`up` and `down` are (x, y), and `padding` is (left, right, top, bottom)."""
    batch, channels, height, width = x.shape
    x = functional.pad(x.reshape(batch, channels, height, 1, width, 1), [0, up[0] - 1, 0, 0, 0, up[1] - 1])
    x = functional.pad(x.reshape(batch, channels, height * up[1], width * up[0]), [max(side, 0) for side in padding])
    left, right, top, bottom = (max(-side, 0) for side in padding)
    # torch.export cannot tell the length of a slice of a dynamic size.
    x = x.narrow(2, top, x.shape[2] - top - bottom).narrow(3, left, x.shape[3] - left - right)
    taps = x.new_ones(1, 1) if f is None else f if flip_filter else f.flip(list(range(f.ndim)))
    passes = [taps * gain] if taps.ndim == 2 else [taps[None] * gain, taps[:, None]]
    # On processors with AVX512-FP16, PyTorch's fp16 convolution can hang on long filters. It too sums in fp32.
    wide = torch.float32 if x.dtype == torch.float16 and x.device.type == "cpu" else x.dtype
    for kernel in passes:
        # The TorchScript exporter needs the weight's shape and the groups as plain numbers.
        shape = [int(size) for size in (channels, 1, *kernel.shape)]
        weight = kernel.to(x.dtype).to(wide).repeat(shape[0], 1, 1, 1).view(shape)
        x = functional.conv2d(x.to(wide), weight, groups=shape[0]).to(x.dtype)
    return x[:, :, :: down[1], :: down[0]]


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: int | Sequence[int] = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
) -> Tensor:
    """`padding` is an integer, (x, y), or (left, right, top, bottom)."""
    sides = [padding] if isinstance(padding, int) else padding
    sides = [side for side in sides for _ in range(4 // len(sides))]
    x = upfirdn2d(bias_act(x, b), fu, (up, up), (1, 1), sides, flip_filter, up**2)
    return upfirdn2d(
        bias_act(x, None, 1, "lrelu", slope, gain, clamp), fd, (1, 1), (down, down), flip_filter=flip_filter
    )


def modulated_conv2d(
    x: Tensor,
    weight: Tensor,
    styles: Tensor,
    noise: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    up: int = 1,
    padding: int | Sequence[int] = 0,
    resample_filter: Tensor | None = None,
    demodulate: bool = True,
    flip_weight: bool = True,
    input_gain: Tensor | None = None,
    **activation: Any,
) -> Tensor:
    """Each image has weights of its own, and is one group of a convolution. `padding` is as for `filtered_lrelu`."""
    weights = weight * styles[:, None, :, None, None]
    if demodulate:
        weights = weights * (weights.square().sum((2, 3, 4), keepdim=True) + 1e-8).rsqrt()
    if input_gain is not None:
        weights = weights * input_gain
    sides = [padding] if isinstance(padding, int) else padding
    sides = [side for side in sides for _ in range(4 // len(sides))]
    if up > 1:
        height, width = (1, 1) if resample_filter is None else (resample_filter.shape[0], resample_filter.shape[-1])
        centring = [(width + up - 1) // 2, (width - up) // 2, (height + up - 1) // 2, (height - up) // 2]
        sides = [side + more for side, more in zip(sides, centring)]
        x = upfirdn2d(x, resample_filter, (up, up), (1, 1), sides, gain=up**2)
    elif any(sides):
        x = functional.pad(x, sides)
    weights = (weights if flip_weight else weights.flip(3, 4)).flatten(0, 1).to(x.dtype)
    y = functional.conv2d(x.flatten(0, 1)[None], weights, groups=len(x))
    y = y.view(len(x), -1, *y.shape[2:])
    return bias_act(
        y if noise is None else y + noise.to(y.dtype), None if bias is None else bias.to(y.dtype), **activation
    )


def kernel_pairs(inputs: Tensor, outputs: Tensor, displacements: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each displacement [K, D], the rows (i, o) with `inputs[i] == outputs[o] + displacement`, by sorted keys.

    The coordinates' bounding box must have fewer than 2 ** 63 cells.
    """
    shifts = functional.pad(displacements.long(), [1, 0])
    every = torch.cat([inputs, outputs]).long()
    low = every.amin(0) - shifts.abs().amax(0)
    extents = every.amax(0) + shifts.abs().amax(0) - low + 1
    steps = extents.cumprod(0) // extents
    keys, order = ((inputs - low) * steps).sum(1).sort()
    wanted = ((outputs - low) * steps).sum(1) + (shifts * steps).sum(1, keepdim=True)
    places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    found = keys[places] == wanted
    offset, rows = found.nonzero(as_tuple=True)
    counts = found.sum(1).tolist()
    return list(zip(order[places[offset, rows]].split(counts), rows.split(counts)))


def sparse_conv(
    features: Tensor, weight: Tensor, pairs: Sequence[tuple[Tensor, Tensor]], rows: int, bias: Tensor | None = None
) -> Tensor:
    """A gather, a matrix product and a scatter for each offset of `kernel_pairs`."""
    output = features.new_zeros(rows, weight.shape[2])
    for matrix, (inputs, outputs) in zip(weight.unbind(0), pairs):
        output.index_add_(0, outputs, features.index_select(0, inputs) @ matrix)
    return output if bias is None else output + bias
