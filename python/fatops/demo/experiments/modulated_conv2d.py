"""One weight and three styles give the photograph three sets of colours.

The demo's arrays need not be PyTorch's, so it runs the layer's kernels around a matrix product: a 1 x 1 convolution.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from fatops._ops.modulation_kernels import ACTIVATE, MODULATE_WEIGHT
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.panels import show_image

_WEIGHT = np.array([[1, 0.3, 0.3], [0.3, 1, 0.3], [0.3, 0.3, 1]], np.float32)
_STYLES = np.array([[1, 1, 1], [3, 0.5, -1], [-1, 0.5, 3]], np.float32)


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    planes = 2 * photo[::2, ::2].transpose(2, 0, 1) - 1
    x = np.stack([planes] * len(_STYLES))
    device_x, weight, styles = (device.upload(array) for array in (x, _WEIGHT[:, :, None, None], _STYLES))

    def run() -> list[Any]:
        shared, input_scale, output_scale = MODULATE_WEIGHT(weight, styles, None, None, None, False, True)
        scaled = ACTIVATE(device_x, None, input_scale)[0]
        convolved = (shared[:, :, 0, 0] @ scaled.reshape(*x.shape[:2], -1)).reshape(x.shape)
        return [ACTIVATE(convolved, None, output_scale)[0]]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        titles = ["Input", *(f"Styles {', '.join(f'{style:g}' for style in row)}" for row in _STYLES)]
        for panel, title, image in zip(axes, titles, [planes, *results[0]]):
            show_image(panel, title, (0.5 + 0.5 * image.transpose(1, 2, 0)).clip(0, 1))

    weights = _WEIGHT.astype(np.float64) * _STYLES[:, None]
    expected = np.einsum("noi,ihw->nohw", weights / np.linalg.norm(weights, axis=2, keepdims=True), planes)
    return Experiment("modulated_conv2d", "modulated_conv2d", "one weight under three styles", run, [expected], draw)
