"""Correlation finds the motion between two frames: the displacement at which their patches agree best."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.motion import animate, flow_colours
from fatops.demo.panels import show_image
from fatops.reference import dain_with_numpy as reference

_REACH = 4
_SIDE = 2 * _REACH + 1
_PATCH = 3
_LONGEST_SIDE = 256


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    step = -(-max(photo.shape[:2]) // _LONGEST_SIDE)
    motion = animate(photo[::step, ::step], _REACH)
    features = [_patches(frame) for frame in (motion.first, motion.second)]
    a, b = (device.upload(array) for array in features)

    def run() -> list[Any]:
        return [fatops.correlation(a, b, _REACH)]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        volume = results[0][0]
        right, down = _REACH, _REACH // 2
        plane = volume[(down + _REACH) * _SIDE + right + _REACH, ..., None]
        found = np.stack(np.divmod(volume.argmax(0), _SIDE)[::-1])[None] - _REACH
        show_image(axes[0], "Input: two frames, overlaid", (motion.first + motion.second)[0].transpose(1, 2, 0) / 2)
        show_image(axes[1], f"One plane: {right} pixels right and {down} down", np.repeat(plane**3, 3, axis=2))
        show_image(axes[2], "The best plane at each pixel, as a flow", flow_colours(found, _REACH))
        show_image(axes[3], "The true flow", flow_colours(motion.flow, _REACH))

    summary = f"patches compared at {_SIDE**2} displacements"
    expected = [reference.correlation(features[0], features[1], _REACH)]
    return Experiment("correlation", "correlation", summary, run, expected, draw)


def _patches(frame: np.ndarray) -> np.ndarray:
    """Each pixel's patch as its channels, with a mean of 0 and a mean square of 1."""
    offsets = np.ndindex(_PATCH, _PATCH)
    patches = np.stack([np.roll(frame[0], np.subtract(offset, _PATCH // 2), (1, 2)) for offset in offsets])
    patches = (patches - patches.mean(0)).reshape(1, -1, *frame.shape[2:])
    return patches / (patches.std(1, keepdims=True) + 1e-6)
