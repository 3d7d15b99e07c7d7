"""Deformable-DETR's attention layer."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from fatops._arguments import as_int
from fatops._backends.tensor_checks import expect_floats, expect_tensor
from fatops._backends.tracing import is_tracing
from fatops._ops.deform_attn import ms_deform_attn, ms_deform_attn_fused
from fatops.reference import with_torch


class MSDeformAttnFunction:
    """`fatops.ms_deform_attn`, called as the original autograd Function is. `im2col_step` is ignored."""

    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Any,
        value_level_start_index: Any,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int = 64,
    ) -> Tensor:
        return ms_deform_attn(
            value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
        )


def ms_deform_attn_core_pytorch(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """The operator in plain PyTorch, to compare with. It runs no fatops kernel."""
    expect_floats("value", value, 4, "[N, S, M, D]")
    expect_floats("sampling_locations", sampling_locations, 6, "[N, Q, M, L, P, 2]")
    expect_floats("attention_weights", attention_weights, 5, "[N, Q, M, L, P]")
    _check_pixel_count("value_spatial_shapes", value_spatial_shapes, "value", value.shape[1])
    shapes = [(int(height), int(width)) for height, width in value_spatial_shapes]
    return with_torch.ms_deform_attn(value, shapes, sampling_locations, attention_weights)


class MSDeformAttn(nn.Module):
    """Multi-scale deformable attention with its four projections. It loads Deformable-DETR's checkpoints.

    The locations and the softmax are worked out inside the kernel, in fp32 also under autocast.
    """

    def __init__(self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4) -> None:
        super().__init__()
        self.d_model = as_int("d_model", d_model, 1)
        self.n_levels = as_int("n_levels", n_levels, 1)
        self.n_heads = as_int("n_heads", n_heads, 1)
        self.n_points = as_int("n_points", n_points, 1)
        if self.d_model % self.n_heads:
            raise ValueError(f"d_model must be divisible by n_heads, got {d_model} and {n_heads}")
        self.im2col_step = 64  # Unused, but models read and set it.
        samples = self.n_heads * self.n_levels * self.n_points
        self.sampling_offsets = nn.Linear(self.d_model, samples * 2)
        self.attention_weights = nn.Linear(self.d_model, samples)
        self.value_proj = nn.Linear(self.d_model, self.d_model)
        self.output_proj = nn.Linear(self.d_model, self.d_model)
        self._reset_parameters()

    @torch.no_grad()
    def _reset_parameters(self) -> None:
        """Each head starts by looking in its own direction, one pixel further with each point."""
        for parameter in self.parameters():
            parameter.zero_()
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)
        angles = torch.arange(self.n_heads, dtype=torch.float32) * (2 * math.pi / self.n_heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        steps = directions / directions.abs().amax(dim=1, keepdim=True)
        distances = torch.arange(1, self.n_points + 1, dtype=torch.float32)
        bias = self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2)
        bias.copy_(steps[:, None, None, :] * distances[:, None])

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Any,
        input_level_start_index: Any,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Returns [N, Q, C].

        Args:
            query: [N, Q, C].
            reference_points: [N, Q, L, 2] for points or [N, Q, L, 4] for boxes (centre, size), from 0 to 1.
            input_flatten: [N, S, C], the pixels of all levels.
            input_spatial_shapes: [L, 2], each level's (height, width).
            input_level_start_index: [L], each level's first pixel.
            input_padding_mask: [N, S], True on padding.
        """
        expect_floats("query", query, 3, "[N, Q, C]")
        expect_floats("input_flatten", input_flatten, 3, "[N, S, C]")
        expect_floats("reference_points", reference_points, 4, "[N, Q, L, 2 or 4]")
        if reference_points.shape[3] not in (2, 4):
            raise ValueError(f"reference_points must have shape [N, Q, L, 2 or 4], got {list(reference_points.shape)}")
        batch, pixels, _ = input_flatten.shape
        if not is_tracing():
            self._check_sizes(query, input_flatten, input_padding_mask)
        _check_pixel_count("input_spatial_shapes", input_spatial_shapes, "input_flatten", pixels)

        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask.unsqueeze(-1), 0)
        samples = (query.shape[0], query.shape[1], self.n_heads, self.n_levels, self.n_points)
        if reference_points.shape[0] == 1:
            reference_points = reference_points.expand(batch, -1, -1, -1)
        output = ms_deform_attn_fused(
            value.view(batch, pixels, self.n_heads, self.d_model // self.n_heads),
            input_spatial_shapes,
            input_level_start_index,
            reference_points,
            self.sampling_offsets(query).view(*samples, 2),
            self.attention_weights(query).view(samples),
            levels_cover_value=True,
        )
        return self.output_proj(output)

    def _check_sizes(self, query: Tensor, pixels: Tensor, mask: Tensor | None) -> None:
        """The projections and the mask would fail in terms of PyTorch's own operands."""
        batch, count, channels = pixels.shape
        if channels != self.d_model:
            raise ValueError(f"input_flatten must have shape [N, S, {self.d_model}], got {list(pixels.shape)}")
        if query.shape[::2] != (batch, channels):
            raise ValueError(f"query must have shape [{batch}, Q, {channels}], got {list(query.shape)}")
        if mask is not None:
            expect_tensor("input_padding_mask", mask)
            fits = mask.shape in ((batch, count), (1, count), (count,))
            if not fits or mask.dtype not in (torch.bool, torch.uint8):
                raise ValueError(
                    f"input_padding_mask must be bool of shape [{batch}, {count}], "
                    f"got {mask.dtype} of shape {list(mask.shape)}"
                )

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, n_levels={self.n_levels}, n_heads={self.n_heads}, n_points={self.n_points}"


def _check_pixel_count(name: str, shapes: Any, owner: str, pixels: int) -> None:
    """Reading a table on the GPU would wait for it. There the kernels answer a wrong table with NaN."""
    if isinstance(shapes, Tensor):
        if shapes.device.type != "cpu" or shapes.ndim != 2 or is_tracing():
            return
        shapes = shapes.tolist()
    try:
        covered = sum([height * width for height, width in shapes])
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold a (height, width) for each level, got {shapes!r}") from None
    if covered != pixels:
        raise ValueError(f"{name} must cover {owner}'s {pixels} pixels, got {covered}")
