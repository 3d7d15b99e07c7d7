"""Deformable attention as a lens: the locations swirl the photograph, and the weights blur it towards the rim."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.panels import show_image
from fatops.reference import with_numpy as reference

_LEVELS = 4
_POINTS = np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]])
_LEVEL_COLOURS = np.array([[1.0, 0.96, 0.8], [0.99, 0.72, 0.35], [0.8, 0.36, 0.4], [0.32, 0.2, 0.48]])


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    height, width = photo.shape[:2]
    pyramid = _pyramid(photo)
    shapes = [level.shape[:2] for level in pyramid]
    sources, shares = _lens(height, width)
    # A level's points spread wider, in its own pixels, the coarser it is.
    spread = np.array([_POINTS * 0.2 * level / shape[::-1] for level, shape in enumerate(shapes)])
    value = np.concatenate([level.reshape(1, -1, 1, 3) for level in pyramid], axis=1)
    locations = (sources.reshape(1, -1, 1, 1, 1, 2) + spread).astype(np.float32)
    weights = np.repeat(shares.reshape(1, -1, 1, _LEVELS, 1) / len(_POINTS), len(_POINTS), axis=4).astype(np.float32)
    arrays = [device.upload(array) for array in (value, locations, weights)]

    def run() -> list[Any]:
        return [fatops.ms_deform_attn(arrays[0], shapes, None, arrays[1], arrays[2])]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        show_image(axes[0], f"Input: a pyramid of {_LEVELS} levels", _nested(pyramid))
        show_image(axes[1], "Locations: where each row and column reads", 0.35 * photo + 0.65)
        places, step = sources * [width, height] - 0.5, max(height, width) // 24
        for lines in (places[step // 2 :: step].swapaxes(0, 1), places[:, step // 2 :: step]):
            axes[1].plot(lines[..., 0], lines[..., 1], color="#0b4f9e", linewidth=0.7, scalex=False, scaley=False)
        show_image(axes[2], "Weights: finest level (light) to coarsest (dark)", shares @ _LEVEL_COLOURS)
        show_image(axes[3], "Output: swirled, and sharp only in the middle", results[0].reshape(photo.shape))

    summary = f"{height * width:,} queries each blend {_LEVELS * len(_POINTS)} bilinear samples"
    expected = [reference.ms_deform_attn(value, shapes, locations, weights)]
    return Experiment("ms_deformable_im2col", "deform_attn", summary, run, expected, draw)


def _pyramid(photo: np.ndarray) -> list[np.ndarray]:
    levels = [photo]
    while len(levels) < _LEVELS:
        height, width = levels[-1].shape[0] // 2, levels[-1].shape[1] // 2
        levels.append(levels[-1][: 2 * height, : 2 * width].reshape(height, 2, width, 2, 3).mean((1, 3)))
    return levels


def _lens(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel, the location that it reads [H, W, 2] and each level's share [H, W, L]."""
    rows, columns = np.mgrid[:height, :width] + 0.5
    position = (columns / width - 0.5) + 1j * (rows / height - 0.5)
    radius = 2 * abs(position)
    source = position * np.exp(1.3j * np.maximum(1 - radius, 0) ** 2) + (0.5 + 0.5j)
    level = np.clip((radius - 0.4) / 0.6, 0, 1) * (_LEVELS - 1)
    shares = np.maximum(1 - abs(level[..., None] - np.arange(_LEVELS)), 0)
    return np.stack([source.real, source.imag], axis=-1), shares


def _nested(pyramid: list[np.ndarray]) -> np.ndarray:
    canvas = pyramid[0].copy()
    for level in pyramid[1:]:
        height, width = level.shape[:2]
        canvas[-height - 3 :, -width - 3 :] = 1
        canvas[-height:, -width:] = level
    return canvas
