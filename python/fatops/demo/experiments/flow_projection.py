"""Flow projection turns the flow that leaves the first frame into the flow that points back to it."""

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


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    reach = min(photo.shape[:2]) // 8
    motion = animate(photo, reach)
    flow, nearness = device.upload(motion.flow), device.upload(motion.nearness)

    def run() -> list[Any]:
        return [
            fatops.flow_projection(flow),
            fatops.flow_projection(flow, nearness),
            fatops.flow_projection(flow, nearness, fill_holes=True),
        ]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        titles = [
            "Input: a disc slides; the hue is the direction",
            "Projected: holes (white), and a mixed overlap",
            "Weighted by nearness: the disc wins",
            "With the holes filled",
        ]
        for panel, title, field in zip(axes, titles, [motion.flow, *results]):
            show_image(panel, title, flow_colours(field, reach) * (0.75 + 0.25 * photo.mean(2, keepdims=True)))

    expected = [
        reference.flow_projection(motion.flow, np.ones_like(motion.nearness)),
        reference.flow_projection(motion.flow, motion.nearness),
        reference.flow_projection(motion.flow, motion.nearness, fill_holes=True),
    ]
    summary = "a flow, carried along itself and reversed"
    return Experiment("flow_projection", "flow_projection", summary, run, expected, draw)
