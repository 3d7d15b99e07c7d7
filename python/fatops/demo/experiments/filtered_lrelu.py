"""filtered_lrelu cuts off the dark half of the photograph, without the jagged edges of a pointwise ReLU."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.panels import show_image
from fatops.reference import with_numpy as reference

_TAPS = 12
_PADDING = [11, 10, 11, 10]
_GAIN, _CLAMP = 24.0, 1.0
_DETAIL = (64, 96)


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    top, left = int(0.42 * photo.shape[0]), int(0.6 * photo.shape[1])
    x = np.ascontiguousarray(photo[top : top + _DETAIL[0], left : left + _DETAIL[1]].transpose(2, 0, 1)[None])
    bias = -np.median(x, axis=(0, 2, 3))
    distances = (np.arange(_TAPS) - (_TAPS - 1) / 2) / 2
    lowpass = fatops.setup_filter(np.sinc(distances) * np.kaiser(_TAPS, 4))
    device_x, device_bias, f = device.upload(x), device.upload(bias), device.upload(lowpass)

    def run() -> list[Any]:
        return [fatops.filtered_lrelu(device_x, f, f, device_bias, 2, 2, _PADDING, _GAIN, 0, _CLAMP)]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        pointwise = reference.bias_act(x, bias, act="relu", gain=_GAIN, clamp=_CLAMP)
        panels = [
            ("Input (a detail, magnified)", x),
            ("A steep, clamped ReLU on each pixel: jagged", pointwise),
            ("The same between up 2 and down 2: smooth", results[0]),
            ("Their difference: the aliasing", 0.5 + pointwise - results[0]),
        ]
        for panel, (title, planes) in zip(axes, panels):
            show_image(panel, title, planes[0].transpose(1, 2, 0), magnified=True)

    samples = reference.upfirdn2d(reference.bias_act(x, bias), lowpass, up=(2, 2), padding=_PADDING, gain=4)
    expected = reference.upfirdn2d(
        reference.bias_act(samples, act="relu", gain=_GAIN, clamp=_CLAMP), lowpass, down=(2, 2)
    )
    return Experiment(
        "filtered_lrelu", "filtered_lrelu", "an activation at twice the resolution", run, [expected], draw
    )
