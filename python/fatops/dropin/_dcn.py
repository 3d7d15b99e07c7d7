"""DCNv3 and DCNv4, as deformable attention with one level, a head for each group and a point for each tap.

The attention kernels multiply a location by the map's size. Unless that is a power of two, some whole positions round
into the cell before them, and take its slope. So the map is padded to such sizes, with the zeros that lie outside it.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fatops import ms_deform_attn
from fatops._for_dropins import as_finite, as_int, attention_gradients, expect_floats
from fatops.dropin._buffers import expect_beside, expect_shape


class _Axis:
    def __init__(self, letter: str, size: int, kernel: int, stride: int, padding: int, dilation: int) -> None:
        self.kernel, self.stride = as_int(f"kernel_{letter}", kernel, 1), as_int(f"stride_{letter}", stride, 1)
        self.padding, self.dilation = as_int(f"pad_{letter}", padding, 0), as_int(f"dilation_{letter}", dilation, 1)
        span = self.dilation * (self.kernel - 1) + 1
        if size + 2 * self.padding < span:
            raise ValueError(f"input's padded size must be at least {span} along {letter}, got {size + 2 * padding}")
        self.size, self.padded_size = size, 1 << max(size - 1, 0).bit_length()
        self.outputs = (size + 2 * self.padding - span) // self.stride + 1

    def locations(self, taps: Tensor, scale: float) -> Tensor:
        """[outputs, 1, K], without the offsets."""
        radius = self.dilation * (self.kernel - 1) // 2
        centres = torch.arange(self.outputs, dtype=taps.dtype, device=taps.device) * self.stride
        centres += radius - self.padding + 0.5
        return (centres[:, None, None] + (taps * self.dilation - radius) * scale) / self.padded_size


class Window:
    """A checked call on `input` [N, H, W, G * D].

    Args:
        settings: `kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, group, group_channels,
            offset_scale`, in the order that every extension has them.
    """

    def __init__(self, input: Tensor, settings: Sequence[Any], remove_center: Any) -> None:
        expect_floats("input", input, 4, "[N, H, W, group * group_channels]")
        self._input = input
        self._rows = _Axis("h", int(input.shape[1]), *settings[0:8:2])
        self._columns = _Axis("w", int(input.shape[2]), *settings[1:8:2])
        self.groups, self._channels = as_int("group", settings[8], 1), as_int("group_channels", settings[9], 1)
        expect_shape("input", input, (*input.shape[:3], self.groups * self._channels))
        self._scale = as_finite("offset_scale", settings[10])
        self._removes_center = as_int("remove_center", remove_center, 0, 1)
        self.taps = self._rows.kernel * self._columns.kernel - self._removes_center
        if not self.taps:
            raise ValueError("remove_center needs a kernel of more than one tap, got 1 x 1")
        self.pixels = (input.shape[0], self._rows.outputs, self._columns.outputs)

    def expect_per_pixel(self, name: str, tensor: Tensor, columns: int) -> None:
        expect_floats(name, tensor)
        expect_shape(name, tensor, (*self.pixels, columns))
        expect_beside(name, tensor, "input", self._input)

    def output(self, offset: Tensor, mask: Tensor) -> Tensor:
        """`offset` and `mask` have 2 K and K values for each pixel and group. It is differentiable."""
        return ms_deform_attn(*self._attention(offset, mask)).view(*self.pixels, self._input.shape[3])

    def gradients(self, offset: Tensor, mask: Tensor, grad_output: Tensor) -> list[Tensor]:
        """Of the input, `offset` and `mask`."""
        self.expect_per_pixel("grad_output", grad_output, self._input.shape[3])
        operands = self._attention(offset, mask)
        for_value, for_locations, for_mask = attention_gradients(grad_output.flatten(1, 2), *operands)
        rows, columns = self._rows, self._columns
        for_value = for_value.view(len(for_value), rows.padded_size, columns.padded_size, self._input.shape[3])
        for_locations[..., 0] *= self._scale / columns.padded_size
        for_locations[..., 1] *= self._scale / rows.padded_size
        for_input = for_value[:, : rows.size, : columns.size].contiguous()
        return [for_input, for_locations.view(offset.shape).to(offset.dtype), for_mask.view(mask.shape)]

    def _attention(self, offset: Tensor, mask: Tensor) -> tuple[Any, ...]:
        rows, columns, value = self._rows, self._columns, self._input
        if (rows.padded_size, columns.padded_size) != value.shape[1:3]:
            value = pad(value, [0, 0, 0, columns.padded_size - columns.size, 0, rows.padded_size - rows.size])
        # After `unflatten`, the TorchScript exporter to ONNX would keep the example's batch.
        value = value.reshape(value.shape[0], value.shape[1] * value.shape[2], self.groups, self._channels)

        # The column is the slow index of a tap. Positions are never held in 16 bits.
        taps = torch.arange(self.taps, dtype=torch.promote_types(value.dtype, torch.float32), device=value.device)
        if self._removes_center:
            taps += taps >= columns.kernel // 2 * rows.kernel + rows.kernel // 2
        x = columns.locations(torch.div(taps, rows.kernel, rounding_mode="floor"), self._scale)
        y = rows.locations(taps % rows.kernel, self._scale)[:, None]
        across, down = offset.reshape(*offset.shape[:3], self.groups, self.taps, 2).unbind(-1)
        x = x.add(across, alpha=self._scale / columns.padded_size)
        y = y.add(down, alpha=self._scale / rows.padded_size)
        samples = (value.shape[0], rows.outputs * columns.outputs, self.groups, 1, self.taps)
        locations = torch.stack([x, y], -1).reshape(*samples, 2)
        return value, [(rows.padded_size, columns.padded_size)], None, locations, mask.reshape(samples)


def expect_count(function: str, arguments: Sequence[Any], after: str, *counts: int) -> None:
    if len(arguments) not in counts:
        raise TypeError(
            f"after its first tensors, {function} takes kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, "
            f"dilation_h, dilation_w, group, group_channels, offset_scale, {after}; got {len(arguments)} arguments"
        )
