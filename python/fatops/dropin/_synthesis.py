"""The synthesis networks of StyleGAN2 and StyleGAN3, computed from the attributes of NVIDIA's modules.

Activations keep their channels last. Each is already multiplied by the next convolution's `input_scale`, so between
two convolutions there is one pass.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import fatops
from fatops._for_dropins import modulation

# StyleGAN3 normalises weights and styles before it demodulates, so its epsilon has no effect.
_NO_EPSILON = 1e-30


def is_as_built(module: Any) -> bool:
    """Whether the settings that the functions below take for granted are still those of NVIDIA's constructors."""
    own = vars(module)
    kind = type(module).__name__
    if kind == "FullyConnectedLayer":
        return own.get("activation", "linear") == "linear" and module.bias is not None
    if kind == "SynthesisLayer":
        if "is_torgb" in own:
            return module.magnitude_ema.ndim == 0
        return not module.use_noise or (module.noise_strength.ndim == 0 and modulation.is_shared(module.noise_const))
    if "block_resolutions" in own:
        blocks = [getattr(module, f"b{resolution}") for resolution in module.block_resolutions]
        architecture, *others = {vars(block).get("architecture", "skip") for block in blocks}
        heads = [architecture == "skip" or block is blocks[-1] for block in blocks]
        return not others and architecture != "resnet" and heads == ["torgb" in block._modules for block in blocks]
    if "layer_names" in own:
        *layers, head = (getattr(module, name) for name in module.layer_names)
        is_pointwise = head.conv_kernel == head.up_factor == head.down_factor == 1 and not any(head.padding)
        return head.is_torgb and is_pointwise and not any(layer.is_torgb for layer in layers)
    return True


def stylegan2(network: Any, ws: Tensor, noise_mode: str, force_fp32: bool) -> Tensor:
    latents = ws.float().unbind(1)
    blocks = [getattr(network, f"b{resolution}") for resolution in network.block_resolutions]
    layers = [(block, getattr(block, name)) for block in blocks for name in ("conv0", "conv1") if hasattr(block, name)]

    def split_of(index: int) -> modulation.Split:
        block, layer = layers[index]
        styles, dtype = _affine(layer.affine, latents[index]), _dtype(block, ws, force_fp32)
        return modulation.split_weight(layer.weight, styles, dtype, up=layer.up, flip_weight=layer.up == 1)

    split, image = split_of(0), None
    x = modulation.activate(blocks[0].const.expand(ws.shape[0], -1, -1, -1), split.input_scale)[0]
    for index, (block, layer) in enumerate(layers):
        x, blur = modulation.convolve(
            x.to(split.weight.dtype), split.weight, layer.up, layer.padding, layer.resample_filter
        )
        scale, is_last = split.output_scale, index + 1 == len(layers)
        split = split if is_last else split_of(index + 1)
        to_rgb = None
        if layer is block.conv1 and hasattr(block, "torgb"):
            head = block.torgb
            base = None if image is None else fatops.upsample2d(image, block.resample_filter)
            styles = _affine(head.affine, latents[index + 1], head.weight_gain)
            to_rgb = modulation.ToRgb(head.weight.flatten(1), styles, head.bias, head.conv_clamp, base)
        noise = _noise(layer, ws, noise_mode)
        x, rgb = modulation.activate(
            x,
            scale,
            blur=blur,
            noise=noise,
            noise_strength=None if noise is None else layer.noise_strength,
            bias=layer.bias,
            activation=modulation.Activation(layer.activation, None, float(layer.act_gain), layer.conv_clamp),
            next_scale=None if is_last else split.input_scale,
            to_rgb=to_rgb,
            only_rgb=is_last,
        )
        image = image if rgb is None else rgb
    return rgb


def stylegan3(network: Any, ws: Tensor, noise_mode: str, force_fp32: bool) -> Tensor:
    first, *latents = ws.float().unbind(1)
    *layers, head = (getattr(network, name) for name in network.layer_names)

    def split_of(index: int, channels: int) -> modulation.Split:
        layer = layers[index]
        return modulation.split_weight(
            layer.weight,
            _affine(layer.affine, latents[index]),
            _dtype(layer, ws, force_fp32),
            epsilon=_NO_EPSILON,
            input_gain=layer.magnitude_ema.rsqrt(),
            padded_channels=(modulation.padded(layer.out_channels), channels),
        )

    split = split_of(0, layers[0].in_channels)
    x = modulation.activate(_fourier_features(network.input, first), split.input_scale)[0]
    for index, layer in enumerate(layers):
        x = modulation.convolve(x.to(split.weight.dtype), split.weight, 1, layer.conv_kernel - 1, None)[0]
        scale, is_last = split.output_scale, index + 1 == len(layers)
        split = split if is_last else split_of(index + 1, int(x.shape[1]))
        attributes = (layer.up_factor, layer.down_factor, layer.padding, math.sqrt(2), 0.2, layer.conv_clamp)
        filters = (layer.up_filter, layer.down_filter)
        x = modulation.filter_scaled(
            x, scale, None if is_last else split.input_scale, *filters, layer.bias, *attributes
        )

    gain = float(network.output_scale)
    styles = _affine(head.affine, latents[-1], head.in_channels**-0.5) * head.magnitude_ema.rsqrt()
    weight, styles = (modulation.with_channels_of(x, values) for values in (head.weight.flatten(1), styles))
    to_rgb = modulation.ToRgb(weight, styles, head.bias, head.conv_clamp, None)
    return modulation.activate(x, None, to_rgb=to_rgb, only_rgb=True)[1] * gain


def _dtype(module: Any, ws: Tensor, force_fp32: bool) -> torch.dtype:
    return torch.float16 if module.use_fp16 and ws.is_cuda and not force_fp32 else torch.float32


def _affine(layer: Any, latent: Tensor, gain: float = 1) -> Tensor:
    beta, alpha = float(layer.bias_gain * gain), float(layer.weight_gain * gain)
    return torch.addmm(layer.bias.float(), latent, layer.weight.float().t(), beta=beta, alpha=alpha)


def _noise(layer: Any, ws: Tensor, mode: str) -> Tensor | None:
    if not layer.use_noise or mode == "none":
        return None
    if mode == "const":
        return modulation.expanded(layer.noise_const, ws.shape[0], (layer.resolution, layer.resolution))
    return torch.randn(ws.shape[0], 1, layer.resolution, layer.resolution, device=ws.device)


def _fourier_features(layer: Any, latent: Tensor) -> Tensor:
    """Plane waves, turned and shifted by the latent and then by `layer.transform`. Nothing comes from the host."""
    motion = _affine(layer.affine, latent)
    cos, sin, shift_x, shift_y = (motion / motion[:, :2].norm(dim=1, keepdim=True))[:, :, None].unbind(1)
    own_x, own_y = layer.freqs.unbind(1)
    turned_x, turned_y = own_x * cos + own_y * sin, own_y * cos - own_x * sin
    waves = torch.stack([turned_x, turned_y, -(turned_x * shift_x + turned_y * shift_y)], 2) @ layer.transform
    along_x, along_y, phases = waves[:, None, None].unbind(4)  # Each is [N, 1, 1, C].
    # A wave that the transform takes beyond the band fades out towards the Nyquist frequency.
    rate = float(layer.sampling_rate)
    amplitudes = ((rate / 2 - waves[:, None, None, :, :2].norm(dim=4)) / (rate / 2 - float(layer.bandwidth))).clamp(
        0, 1
    )
    columns, rows = (
        torch.linspace((1 - size) / 2 / rate, (size - 1) / 2 / rate, size, device=latent.device)
        for size in map(int, layer.size)
    )
    cycles = (phases + layer.phases + columns[:, None] * along_x) + rows[:, None, None] * along_y
    features = torch.sin(cycles * (2 * math.pi)) * (amplitudes / math.sqrt(layer.channels))
    return (features @ layer.weight.t()).permute(0, 3, 1, 2)
