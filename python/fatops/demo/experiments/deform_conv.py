"""Deformable convolution turns an edge filter at each pixel, so that it always faces the centre of the picture."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.motion import flow_colours
from fatops.demo.panels import show_image
from fatops.reference import deform_conv_with_numpy as reference

_LONGEST_SIDE = 256
_SOBEL = np.outer([1, 2, 1], [-1, 0, 1])


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    step = -(-max(photo.shape[:2]) // _LONGEST_SIDE)
    picture = photo[::step, ::step]
    height, width, channels = picture.shape
    rows, columns = np.mgrid[:height, :width]
    turn = np.exp(1j * np.arctan2(rows - height / 2, columns - width / 2))
    moves = [complex(j - 1, i - 1) * (turn - 1) for i, j in np.ndindex(3, 3)]
    offset = np.stack([part for move in moves for part in (move.imag, move.real)])[None]
    weight = np.stack([np.stack([sobel / channels] * channels) for sobel in (_SOBEL, _SOBEL.T)])
    operands = [np.ascontiguousarray(array, np.float32) for array in (picture.transpose(2, 0, 1)[None], offset, weight)]
    image, moved, filters = (device.upload(array) for array in operands)

    def run() -> list[Any]:
        return [fatops.deform_conv2d(image, moved, filters, padding=1)]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        show_image(axes[0], "Input", picture)
        show_image(axes[1], "The offset of one tap, as a flow", flow_colours(offset[:, [11, 10]], 2))
        for axis, title, edges in zip(axes[2:], ("Edges round the centre", "Edges towards it"), results[0][0]):
            show_image(axis, title, np.repeat(abs(edges)[..., None], 3, axis=2))

    expected = [reference.deform_conv2d(operands[0], operands[1], operands[2], padding=1)]
    return Experiment("deform_conv", "deform_conv", "edge filters turned at each pixel", run, expected, draw)
