"""The polygons behind mmcv's differentiable rotated IoU.

Its Python finds the polygon's vertices with exact comparisons, which go wrong for about half of the boxes that share a
side. So `oriented_box_intersection_2d` is replaced too, and not only the extension's sort.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

import fatops
from fatops._for_dropins import expect_floats
from fatops.dropin._buffers import expect_shape

__all__ = ["oriented_box_intersection_2d"]

_MOST_VERTICES = 8
_COINCIDENT = 1e-5  # As a share of the polygon's size.


def _closed_order(vertices: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """[..., 9]: the distinct valid `vertices` by angle about the origin, then the first; and which are padding."""
    vertices = vertices.masked_fill(~is_valid[..., None], 0)
    size = vertices.abs().amax((-2, -1), keepdim=True)
    is_same = (vertices[..., None, :] - vertices[..., None, :, :]).abs().amax(-1) <= _COINCIDENT * size
    is_valid = is_valid & ~(is_same & is_valid[..., None, :]).tril(-1).any(-1)
    angles = torch.atan2(vertices[..., 1], vertices[..., 0]).remainder(2 * math.pi).masked_fill(~is_valid, math.inf)
    order = angles.argsort(-1)[..., :_MOST_VERTICES]
    count = is_valid.sum(-1, keepdim=True).clamp(max=_MOST_VERTICES)
    slots = torch.arange(_MOST_VERTICES + 1, device=order.device)
    return order.gather(-1, slots * (slots < count)), (slots > count) | (count < 3)


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """For 8 corners and 16 crossings. The padding names an invalid crossing, whose value and gradient are 0."""
    expect_floats("vertices", vertices, 4, "[B, N, 24, 2]")
    expect_shape("vertices", vertices, (*vertices.shape[:2], 24, 2))
    expect_shape("mask", mask, vertices.shape[:3])
    order, is_padding = _closed_order(vertices.detach(), mask.bool())
    return torch.where(is_padding, 8 + mask[..., 8:].int().argmin(-1, keepdim=True), order).int()


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _parts_inside(corners: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """For two rectangles [2, ..., 4, 2]: how far along each side its part inside the other starts, and its length."""
    others, other_sides = corners.flip(0)[..., None, :, :], sides.flip(0)[..., None, :, :]
    depths, rates = _cross(other_sides, corners[..., None, :] - others), _cross(other_sides, sides[..., None, :])
    crossings = -depths / rates
    start = crossings.masked_fill(rates <= 0, 0).amax(-1).clamp(0, 1)
    end = crossings.masked_fill(rates >= 0, 1).masked_fill((rates == 0) & (depths < 0), 0).amin(-1).clamp(0, 1)
    return start[..., None], (end - start).clamp(min=0)[..., None]


def oriented_box_intersection_2d(corners1: Tensor, corners2: Tensor) -> tuple[Tensor, Tensor]:
    """The shared area [B, N] of counter-clockwise rectangles [B, N, 4, 2], and its polygon [B, N, 9, 2]."""
    expect_floats("corners1", corners1, 4, "[B, N, 4, 2]")
    expect_shape("corners1", corners1, (*corners1.shape[:2], 4, 2))
    expect_shape("corners2", corners2, corners1.shape)
    corners = torch.stack([corners1, corners2])
    corners = corners if corners.dtype == torch.float64 else corners.float()
    origin = corners[0, :, :, :1].detach()
    corners = corners - origin
    sides = corners.roll(-1, -2) - corners
    fixed, fixed_sides = corners.detach(), sides.detach()

    angles = torch.atan2(fixed_sides[..., 0, 1:], fixed_sides[..., 0, :1])
    boxes = torch.cat([fixed.mean(-2), fixed_sides[..., :2, :].norm(dim=-1), angles], -1).flatten(1, 2)
    area = fatops.box_overlap(boxes[0], boxes[1], "area", paired=True).view(corners1.shape[:2])

    # The area grows by what its outline sweeps, which gives the gradient with no division by an angle between sides.
    start, length = _parts_inside(fixed, fixed_sides)
    swept = _cross(corners + (start + length / 2) * sides, length * fixed_sides).sum((0, -1))
    area = area + (swept - swept.detach()).masked_fill(area == 0, 0)

    vertices = torch.cat((corners + start * sides).unbind(), -2)
    is_valid = torch.cat((length > 0).unbind(), -2)
    middle = (vertices.detach() * is_valid).sum(-2, keepdim=True) / is_valid.sum(-2, keepdim=True).clamp(min=1)
    order, is_padding = _closed_order(vertices.detach() - middle, is_valid[..., 0])
    polygon = (vertices + origin).gather(-2, order[..., None].expand(-1, -1, -1, 2))
    return area.to(corners1.dtype), polygon.masked_fill(is_padding[..., None], 0).to(corners1.dtype)
