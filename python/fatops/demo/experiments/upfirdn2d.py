"""upfirdn2d shrinks the photograph without and with a low-pass filter, and enlarges it again."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.panels import show_image
from fatops.reference import with_numpy as reference

_FACTOR = 4
_TAPS = 6 * _FACTOR


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    x = photo.transpose(2, 0, 1)[None]
    distances = (np.arange(_TAPS) - (_TAPS - 1) / 2) / _FACTOR
    lanczos = fatops.setup_filter(np.sinc(distances) * np.sinc(distances / 3))
    device_x, device_filter = device.upload(x), device.upload(lanczos)

    def run() -> list[Any]:
        small = fatops.downsample2d(device_x, device_filter, _FACTOR)
        aliased = fatops.upfirdn2d(device_x, None, down=_FACTOR)
        return [aliased, small, fatops.upsample2d(small, device_filter, _FACTOR)]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        panels = [
            ("Input (a detail, magnified)", x, _FACTOR),
            (f"Down {_FACTOR}, no filter: edges break up", results[0], 1),
            (f"Down {_FACTOR} through the filter: no aliasing", results[1], 1),
            (f"Then up {_FACTOR} through the filter: no blocks", results[2], _FACTOR),
        ]
        # In pixels of the small image, so that all four show the same part.
        height, width = results[1].shape[2:]
        top, bottom, left, right = (int(edge) for edge in (0.24 * height, 0.66 * height, 0.46 * width, 0.88 * width))
        for panel, (title, planes, scale) in zip(axes, panels):
            detail = planes[0, :, top * scale : bottom * scale, left * scale : right * scale]
            show_image(panel, title, detail.transpose(1, 2, 0), magnified=True)

    both, margin = (_FACTOR, _FACTOR), (_TAPS - _FACTOR) // 2
    small = reference.upfirdn2d(x, lanczos, down=both, padding=[margin] * 4)
    large = reference.upfirdn2d(small, lanczos, up=both, padding=[margin + _FACTOR - 1, margin] * 2, gain=_FACTOR**2)
    expected = [reference.upfirdn2d(x, None, down=both), small, large]
    return Experiment("upfirdn2d", "upfirdn2d", f"resampling with a {_TAPS}-tap Lanczos filter", run, expected, draw)
