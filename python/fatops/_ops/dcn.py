"""DCNv3 and DCNv4, the deformable convolutions that have no weights of their own."""

from __future__ import annotations

from typing import Any, Sequence

from fatops._arguments import Array
from fatops._backends.description import Result, like
from fatops._backends.operator import Operator


def dcnv3(
    input: Array,
    offset: Array,
    mask: Array,
    kernel_size: int | Sequence[int] = 3,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Array:
    """out[n, y, x, g] = sum over the window's taps k of mask * bilinear(input[n, :, :, g], tap k + offset).

    Args:
        input: [N, H, W, G * D]: G groups of D channels.
        offset: [N, Ho, Wo, G * K * 2], (horizontal, vertical), in pixels. A tap's column is its slow index.
        mask: [N, Ho, Wo, G * K], used as given.
        kernel_size, stride, padding, dilation: As for a convolution: one number, or (vertical, horizontal).
        offset_scale: Multiplies each tap's distance from the window's centre, with its offset.
        remove_center: Leaves out the central tap, so that K is one less.

    Returns:
        [N, Ho, Wo, G * D] in `input`'s dtype. Positions and sums are fp32, or fp64 for an fp64 input.
    """
    return V3(input, offset, mask, kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)


def dcnv4(
    input: Array,
    offset_mask: Array,
    kernel_size: int | Sequence[int] = 3,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Array:
    """`dcnv3` with the offsets and the mask in one array.

    Args:
        offset_mask: [N, Ho, Wo, P]. Each group has 2 K offsets and then K weights, and P is 3 G K rounded up to a
            multiple of 8. The padding is not read, and its gradient is 0.
    """
    return V4(input, offset_mask, kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)


def _shapes(input: Array, offset: Array, *others: Any) -> list[Result]:
    return [Result([input.shape[0], *offset.shape[1:3], input.shape[3]])]


def _composed(*arguments: Any) -> Array:
    from fatops.reference import attention_with_torch

    return attention_with_torch.dcnv3(*arguments)


def _composed_packed(input: Array, offset_mask: Array, *attributes: Any) -> Array:
    (height, width), *_, groups, _, remove_center = attributes
    taps = height * width - remove_center
    packed = offset_mask[..., : 3 * groups * taps].reshape(*offset_mask.shape[:3], groups, 3 * taps)
    return _composed(input, packed[..., : 2 * taps], packed[..., 2 * taps :], *attributes)


_FIRST_ORDER = "fatops.dcnv3 and fatops.dcnv4 have no second derivative"
V3_BACKWARD = Operator("dcnv3_backward", lambda *given: [*map(like, given[1:4])], backward=_FIRST_ORDER)
V4_BACKWARD = Operator("dcnv4_backward", lambda *given: [*map(like, given[1:3])], backward=_FIRST_ORDER)
V3 = Operator("dcnv3", _shapes, adjoint=V3_BACKWARD, composed=_composed)
V4 = Operator("dcnv4", _shapes, adjoint=V4_BACKWARD, composed=_composed_packed)
