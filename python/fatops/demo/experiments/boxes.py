"""Rotated boxes are laid along the photograph's edges. NMS thins them out, and points in boxes paints what is left."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.panels import show_image
from fatops.reference import geometry_with_numpy as reference

_PROPOSALS = 400
_LONGEST_SIDE = 160
_THRESHOLD = 0.05
_BOX_SIZE = (12.3, 4.1, 1)  # No pixel lies on a side of an upright box.


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    step = -(-max(photo.shape[:2]) // _LONGEST_SIDE)
    small = photo[::step, ::step]
    grey = small.mean(2)
    down, right = (np.roll(grey, -1, axis) - np.roll(grey, 1, axis) for axis in (0, 1))
    rows, columns = np.indices(grey.shape).reshape(2, -1)
    pixels = np.stack([columns, rows, 0 * rows], 1).astype(np.float32)
    strengths = np.hypot(down, right).ravel()
    chosen = np.sort(np.argsort(-strengths, kind="stable")[: 4 * _PROPOSALS])[::4]
    angles = np.arctan2(right, -down).ravel()[chosen]
    boxes = np.column_stack([pixels[chosen], np.tile(_BOX_SIZE, (len(chosen), 1)), angles]).astype(np.float32)
    scores = strengths[chosen]
    device_boxes, device_scores, device_pixels = (device.upload(array) for array in (boxes, scores, pixels[None]))

    def run() -> list[Any]:
        kept = fatops.nms(device_boxes, device_scores, _THRESHOLD)
        owners = fatops.points_in_boxes(device_pixels, device_boxes[kept][None])
        return [fatops.box_overlap(device_boxes, device_boxes), kept, owners]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        kept = np.clip(results[1], 0, len(boxes) - 1)
        for panel, title, shown in ((0, "Input: {} boxes along edges", boxes), (2, "NMS keeps {}", boxes[kept])):
            show_image(axes[panel], title.format(len(shown)), small * 0.6)
            outlines = np.array([reference.corners(box)[[0, 1, 2, 3, 0]] for box in shown])
            axes[panel].plot(*outlines.T, color="#ffd33d", linewidth=0.5, scalex=False, scaley=False)
        show_image(axes[1], "The IoU of every pair", 1 - np.repeat(results[0][..., None].clip(0) ** 0.5, 3, axis=2))
        owners = results[2].reshape(*grey.shape, 1)
        colours = 0.6 + 0.4 * np.cos(owners * np.array([1.0, 2.3, 3.7]))
        show_image(axes[3], "The first box that holds each pixel", np.where(owners < 0, small * 0.4, colours), True)

    ious = reference.box_overlap(boxes, boxes)
    kept = reference.nms(ious, scores, _THRESHOLD)
    inside = reference.points_in_boxes_mask(pixels[None], boxes[None, kept])
    expected = [ious, kept, np.where(inside.any(1), inside.argmax(1), -1)]
    return Experiment("boxes", "boxes", "rotated overlaps, NMS and points in boxes", run, expected, draw)
