"""Small synthesis networks with the class and attribute names of NVIDIA's, computed by fatops' references."""

import math

import numpy as np
import torch
from torch import nn

import fatops
from fatops.reference import with_torch


def normal(*shape):
    return nn.Parameter(torch.randn(shape))


def working_dtype(module, ws, force_fp32):
    return torch.float16 if module.use_fp16 and ws.is_cuda and not force_fp32 else torch.float32


class FullyConnectedLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = normal(outputs, inputs), normal(outputs)
        self.weight_gain, self.bias_gain, self.activation = inputs**-0.5, 0.5, "linear"

    def forward(self, w):
        bias = None if self.bias is None else self.bias * self.bias_gain
        return with_torch.bias_act(w @ self.weight.t() * self.weight_gain, bias, act=self.activation)


class Second:
    class SynthesisLayer(nn.Module):
        def __init__(self, w_dim, inputs, outputs, resolution, up):
            super().__init__()
            self.affine = FullyConnectedLayer(w_dim, inputs)
            self.weight, self.bias, self.noise_strength = normal(outputs, inputs, 3, 3), normal(outputs), normal()
            self.register_buffer("noise_const", torch.randn(resolution, resolution))
            self.register_buffer("resample_filter", fatops.setup_filter([1, 3, 3, 1], "cpu"))
            self.resolution, self.up, self.padding, self.use_noise = resolution, up, 1, True
            self.activation, self.act_gain, self.conv_clamp = "lrelu", math.sqrt(2), 6

        def forward(self, x, w, noise_mode="random"):
            noise = {"const": self.noise_const, "none": 0 * self.noise_const}.get(noise_mode)
            if noise_mode == "random":
                noise = torch.randn(len(x), 1, self.resolution, self.resolution, device=x.device)
            options = {
                "up": self.up,
                "padding": 1,
                "resample_filter": self.resample_filter,
                "flip_weight": self.up == 1,
            }
            operands = (x, self.weight, self.affine(w), noise * self.noise_strength, self.bias)
            return with_torch.modulated_conv2d(*operands, **options, act="lrelu", clamp=self.conv_clamp)

    class ToRGBLayer(nn.Module):
        def __init__(self, w_dim, inputs, colours):
            super().__init__()
            self.affine = FullyConnectedLayer(w_dim, inputs)
            self.weight, self.bias = normal(colours, inputs, 1, 1), normal(colours)
            self.weight_gain, self.conv_clamp = inputs**-0.5, 6

        def forward(self, x, w):
            styles = self.affine(w) * self.weight_gain
            return with_torch.modulated_conv2d(
                x, self.weight, styles, None, self.bias, demodulate=False, clamp=self.conv_clamp
            )

    class SynthesisBlock(nn.Module):
        def __init__(self, w_dim, channels, resolution, colours):
            super().__init__()
            if resolution == 4:
                self.const = normal(channels, 4, 4)
            else:
                self.conv0 = Second.SynthesisLayer(w_dim, channels, channels, resolution, 2)
            self.conv1 = Second.SynthesisLayer(w_dim, channels, channels, resolution, 1)
            self.torgb = Second.ToRGBLayer(w_dim, channels, colours)
            self.register_buffer("resample_filter", self.conv1.resample_filter.clone())
            self.use_fp16, self.architecture = resolution > 8, "skip"

        def forward(self, x, image, ws, force_fp32=False, **options):
            if x is None:
                x = self.const.expand(len(ws), -1, -1, -1)
            else:
                x = self.conv0(x.to(working_dtype(self, ws, force_fp32)), ws[:, -3], **options)
                image = with_torch.upfirdn2d(image, self.resample_filter, (2, 2), padding=(2, 1, 2, 1), gain=4)
            x = self.conv1(x, ws[:, -2], **options)
            return x, image + self.torgb(x, ws[:, -1]).float() if self.architecture == "skip" else image

    class SynthesisNetwork(nn.Module):
        def __init__(self, w_dim=8, img_resolution=32, img_channels=3, channel_base=None, channel_max=16):
            super().__init__()
            self.block_resolutions = [2**power for power in range(2, img_resolution.bit_length())]
            self.w_dim, self.num_ws = w_dim, 2 * len(self.block_resolutions)
            for resolution in self.block_resolutions:
                self.add_module(f"b{resolution}", Second.SynthesisBlock(w_dim, channel_max, resolution, img_channels))

        def forward(self, ws, **options):
            assert ws.shape[1:] == (self.num_ws, self.w_dim), "wrong latents"
            x, image = None, 0
            for index, resolution in enumerate(self.block_resolutions):
                x, image = getattr(self, f"b{resolution}")(x, image, ws[:, : 2 * index + 2], **options)
            return image


class Third:
    class SynthesisInput(nn.Module):
        def __init__(self, w_dim, channels, side):
            super().__init__()
            self.affine, self.weight = FullyConnectedLayer(w_dim, 4), normal(channels, channels)
            self.affine.bias.data[0] += 8  # As in trained networks, the rotation is far from the zero vector.
            self.register_buffer("freqs", 2 * torch.randn(channels, 2))
            self.register_buffer("phases", torch.rand(channels))
            self.register_buffer("transform", torch.eye(3))
            self.channels, self.size, self.sampling_rate, self.bandwidth = channels, np.array([side + 2, side]), 16, 2

        def forward(self, w):
            """As complex numbers: a wave of frequency f has the phase Re(conj(f) z) at the point z."""
            turn, shift = torch.view_as_complex(self.affine(w).view(-1, 2, 2)).unbind(1)
            freqs = torch.view_as_complex(self.freqs) * (turn.conj() / turn.abs())[:, None]
            phases = self.phases - (freqs.conj() * (shift / turn.abs())[:, None]).real
            moved = torch.stack([freqs.real, freqs.imag, phases - self.phases], 2) @ self.transform
            x, y = (torch.tensor((np.arange(side) + 0.5 - side / 2) / self.sampling_rate).to(w) for side in self.size)
            cycles = (moved[..., 2] + self.phases)[..., None, None] + moved[..., 0, None, None] * x
            cycles = cycles + moved[..., 1, None, None] * y[:, None]
            fade = (moved[..., :2].norm(dim=2) - self.bandwidth) / (self.sampling_rate / 2 - self.bandwidth)
            waves = torch.sin(2 * math.pi * cycles) * (1 - fade).clamp(0, 1)[..., None, None]
            return torch.einsum("oc,nchw->nohw", self.weight, waves) / math.sqrt(self.channels)

    class SynthesisLayer(nn.Module):
        def __init__(self, w_dim, inputs, outputs, up, use_fp16):
            super().__init__()
            self.is_torgb, self.use_fp16, self.in_channels, self.out_channels = up == 1, use_fp16, inputs, outputs
            self.conv_kernel, self.up_factor, self.down_factor = (1, 1, 1) if up == 1 else (3, up, 2)
            self.affine = FullyConnectedLayer(w_dim, inputs)
            self.weight, self.bias = normal(outputs, inputs, self.conv_kernel, self.conv_kernel), normal(outputs)
            self.padding, self.conv_clamp = {1: [0] * 4, 2: [9, 8] * 2, 4: [6, 3] * 2}[up], 6
            self.register_buffer("magnitude_ema", torch.rand(()) + 0.5)
            for name, factor in (("up_filter", up), ("down_filter", 2)):
                self.register_buffer(name, None if up == 1 else fatops.setup_filter(np.hanning(6 * factor), "cpu"))

        def forward(self, x, w, noise_mode="random", force_fp32=False, update_emas=False):
            if update_emas:
                self.magnitude_ema.copy_(x.detach().float().square().mean())
            styles = self.affine(w) * (self.in_channels**-0.5 if self.is_torgb else 1)
            options = {
                "padding": self.conv_kernel - 1,
                "demodulate": not self.is_torgb,
                "input_gain": self.magnitude_ema.rsqrt(),
            }
            x = with_torch.modulated_conv2d(x.to(working_dtype(self, w, force_fp32)), self.weight, styles, **options)
            rectifier = (1, 1) if self.is_torgb else (math.sqrt(2), 0.2)
            geometry = (self.up_factor, self.down_factor, self.padding)
            return with_torch.filtered_lrelu(
                x, self.up_filter, self.down_filter, self.bias.to(x.dtype), *geometry, *rectifier, self.conv_clamp
            )

    class SynthesisNetwork(nn.Module):
        def __init__(self, w_dim=8, img_resolution=None, img_channels=3, channel_base=None, channel_max=19):
            super().__init__()
            self.w_dim, self.num_ws, self.output_scale = w_dim, 5, 0.25
            self.input = Third.SynthesisInput(w_dim, channel_max, 12)
            self.layer_names = ["L0", "L1", "L2", "L3"]
            for name, up in zip(self.layer_names, (2, 4, 2, 1)):
                outputs = img_channels if up == 1 else channel_max
                self.add_module(name, Third.SynthesisLayer(w_dim, channel_max, outputs, up, name != "L0"))

        def forward(self, ws, **options):
            assert ws.shape[1:] == (self.num_ws, self.w_dim), "wrong latents"
            x = self.input(ws[:, 0])
            for index, name in enumerate(self.layer_names):
                x = getattr(self, name)(x, ws[:, index + 1], **options)
            return x.float() * self.output_scale
