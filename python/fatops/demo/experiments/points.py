"""Furthest point sampling spreads centres over the scan, and ball query gathers a patch round each."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.panels import VoxelCamera, show_image
from fatops.reference import geometry_with_numpy as reference

_PICKS = 256
_RADIUS = 5.0  # In voxels.
_NEIGHBORS = 128


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    voxels, first_points = np.unique(cloud.voxels, axis=0, return_index=True)
    colours, points = cloud.colours[first_points], voxels[:, 1:].astype(np.float32)
    picks = reference.furthest_point_sample(points, _PICKS)
    device_points, device_centres = device.upload(points[None]), device.upload(points[None, picks])

    def run() -> list[Any]:
        balls = fatops.ball_query(device_points, device_centres, _RADIUS, _NEIGHBORS)
        return [fatops.furthest_point_sample(device_points, _PICKS)[0], balls[0]]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        camera = VoxelCamera(voxels, cloud.eye)
        centres, balls = (np.clip(result, 0, len(voxels) - 1) for result in results)
        show_image(axes[0], f"Input: {len(voxels):,} points", camera.render(voxels, colours))
        hues = 0.6 + 0.4 * np.cos(np.arange(_PICKS)[:, None] * np.array([1.0, 2.3, 3.7]))
        for panel, count in ((1, _PICKS // 8), (2, _PICKS)):
            show_image(axes[panel], f"The first {count} picks", camera.render(voxels[centres[:count]], hues[:count], 3))
        painted = colours * 0.35
        painted[balls] = hues[:, None]
        show_image(axes[3], f"The points within {_RADIUS:g} voxels of each", camera.render(voxels, painted))

    expected = [picks, reference.ball_query(points, points[picks], _RADIUS, _NEIGHBORS)]
    return Experiment("points", "points", "furthest point sampling and ball query", run, expected, draw)
