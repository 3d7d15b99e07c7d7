"""Filter interpolation ripples the photograph, and filters each pixel in a way of its own."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.motion import flow_colours
from fatops.demo.panels import show_image
from fatops.reference import dain_with_numpy as reference


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    height, width = photo.shape[:2]
    image = photo.transpose(2, 0, 1)[None]
    rows, columns = np.mgrid[:height, :width]
    position = ((columns - width / 2) + 1j * (rows - height / 2)) / min(height, width)
    reach = min(height, width) / 36
    ripple = reach * np.sin(28 * abs(position)) * np.exp(1j * np.angle(position))
    flow = np.stack([ripple.real, ripple.imag])[None].astype(np.float32)
    # The four middle taps alone are bilinear sampling. Less the pixels beyond them, they leave only the edges.
    middle = np.outer([0, 1, 1, 0], [0, 1, 1, 0]).reshape(1, 16, 1, 1)
    edges = 4 * (middle - np.outer([1, 0, 0, 1], [1, 0, 0, 1]).reshape(1, 16, 1, 1))
    share = np.clip(4 * columns / width - 1.5, 0, 1)
    filters = [(middle + part * (edges - middle)).astype(np.float32) for part in (0 * share, share)]
    device_image, device_flow, *device_filters = (device.upload(array) for array in (image, flow, *filters))

    def run() -> list[Any]:
        return [fatops.filter_interpolation(device_image, device_flow, filter) for filter in device_filters]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        show_image(axes[0], "Input", photo)
        show_image(axes[1], "Flow: the hue is the direction", flow_colours(flow, reach))
        show_image(axes[2], "With bilinear filters", results[0][0].transpose(1, 2, 0))
        show_image(axes[3], "With filters that turn into edge detectors", results[1][0].transpose(1, 2, 0))

    expected = [reference.filter_interpolation(image, flow, filter) for filter in filters]
    summary = "a warp through a 4 x 4 filter for each pixel"
    return Experiment("filter_interpolation", "filter_interpolation", summary, run, expected, draw)
